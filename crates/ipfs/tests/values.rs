//! From a log's value to references, and from a document to rows.

use nuthatch_ipfs::{Cell, Column, Reference, Selector, project};

/// One block's CID in the spellings that Kubo gives it.
const V0: &str = "QmdJ76PDiGMHTKnw9CnXyLQRN4nMVwqb44JU34MrKdrh12";
const V1: &str = "bafybeig6hbsobq2ssuw4bydd7bw4qz7jwjbr3xxrq2fmnpeovwahdbqkbe";
const BASE36: &str = "k2jmtxwwi08yhpl70oon55c1mnfobt8kfoi7pjfh0doyzluzba2lbhft";
const DIGEST: &str = "de3864e0c352952dc0e063f86dc867e9b2431ddef1868ac6bc8ead8071860a09";

fn spell(pattern: &str) -> String {
    pattern.replace("V0", V0).replace("V1", V1).replace("BASE36", BASE36).replace("DIGEST", DIGEST)
}

#[test]
fn every_form_gives_the_canonical_reference() {
    let cases = [
        (" V0\n\0\0", "V0"),
        ("BASE36", "V1"),
        ("0xDIGEST", "V0"),
        ("ipfs://V1/1.json", "V1/1.json"),
        ("IPFS://ipfs/V0//a/./b/../c/", "V0/a/c"),
        ("/ipfs/V0/a b", "V0/a%20b"),
        ("https://user:key@gateway.example/x/ipfs/V0/%c3%a9%2F%25?filename=y#z", "V0/%C3%A9%2F%25"),
        ("https://V1.ipfs.gateway.example/ipfs/V0", "V1/ipfs/V0"),
        ("gateway.example/ipfs/V0", "V0"),
        ("https://node.example/ipfs/api/v0/cat?length=9&arg=%2Fipfs%2FV0%2F100%25", "V0/100%25"),
        ("http://node.example:5001/api/v0/cat?arg=V1", "V1"),
    ];
    for (written, canonical) in cases {
        let found = Reference::find(spell(written).as_bytes()).expect(written);
        assert_eq!(found.to_string(), spell(canonical));
        assert_eq!(found.to_string().parse::<Reference>(), Ok(found));
    }
    for (hex, canonical) in [("DIGEST", V0), ("1220DIGEST", V0), ("01701220DIGEST", V1)] {
        assert_eq!(Reference::find(&const_hex::decode(spell(hex)).unwrap()).unwrap().to_string(), canonical);
    }
}

#[test]
fn other_values_name_nothing() {
    let (deep, padded) = (format!("V0{}", "/a".repeat(17)), format!("{:\0<32}", "USDC"));
    let texts = ["", "Qm", "V0x", "V0/..", "V0/%ff", "ipns://V1", "https://host.example/V0", "ipfs://é"];
    for text in texts.into_iter().chain(["https://example.com/token/123456", deep.as_str(), padded.as_str()]) {
        assert_eq!(Reference::find(spell(text).as_bytes()), None, "{text}");
    }
    assert_eq!(Reference::find(&[0; 32]), None);
}

#[test]
fn a_selector_keeps_the_matching_objects() {
    let matching = [("topic", "qos"), ("v", "2")].map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let selector = Selector { key: "hash".to_owned(), matching };
    let find = |json: &str| selector.find(spell(json).as_bytes()).iter().map(Reference::to_string).collect::<Vec<_>>();
    assert_eq!(find(r#"{"hash": "ipfs://V0", "topic": "qos", "v": 2}"#), [V0]);
    let list = r#"[7, {"hash": "V0/other", "topic": "x", "v": 2}, {"hash": "V0/bare"}, {"topic": "qos", "v": 2},
        {"hash": "V1", "topic": "qos", "v": "2"}, {"hash": "BASE36", "topic": "qos", "v": 2}]"#;
    assert_eq!(find(list), [V1]);
    assert!(find("V0").is_empty());
}

fn rows(ty: &str, document: &str) -> Result<Vec<Cell>, String> {
    let column: Column = serde_json::from_str(&format!(r#"{{"name": "x", "type": "{ty}"}}"#)).unwrap();
    project(document.as_bytes(), &[column], 3).map(|rows| rows.concat()).map_err(|failure| failure.to_string())
}

#[test]
fn values_are_projected_exactly() {
    let texts = |texts: [&str; 3]| Ok(texts.map(|text| Cell::Text(text.to_owned())).to_vec());
    assert_eq!(rows("string", r#"[{"x": "a\u0000"}, {"X": "b"}, {"x": null}]"#), texts(["a\u{10FE00}", "", ""]));
    let wide = "123456789012345678901234567890.10";
    assert_eq!(rows("number", &format!(r#"[{{"x": {wide}}}, {{"x": "-7"}}, {{}}]"#)), texts([wide, "-7", ""]));
    assert_eq!(rows("u64", r#"{"x": 18446744073709551615}"#), Ok(vec![Cell::U64(u64::MAX)]));
    assert_eq!(rows("i64", r#"[{"x": "-1"}]"#), Ok(vec![Cell::I64(-1)]));
    assert_eq!(rows("bool", r#"[{"x": true }]"#), Ok(vec![Cell::Bool(true)]));
    let address = format!(r#"[{{"x": "0x{}"}}]"#, "aB".repeat(20));
    assert_eq!(rows("address", &address), Ok(vec![Cell::Address([0xab; 20])]));
    assert_eq!(rows("bool", "[]"), Ok(Vec::new()));
}

#[test]
fn one_misfit_drops_the_document() {
    let cases = [
        ("string", r#"[{"x": "a"}, {"x": 1}]"#, "element 1 does not fit"),
        ("number", r#"[{"x": "1 apple"}]"#, "does not fit"),
        ("number", r#"[{"x": true}]"#, "does not fit"),
        ("u64", r#"[{"x": 18446744073709551616}]"#, "does not fit"),
        ("i64", r#"[{"x": 1.5}]"#, "does not fit"),
        ("bool", r#"[{"x": "true"}]"#, "does not fit"),
        ("address", r#"[{"x": "0x12"}]"#, "does not fit"),
        ("u64", "[{}]", "is missing"),
        ("string", "[[]]", "is not an object"),
        ("string", "[{}, {}, {}, {}]", "at most 3"),
        ("string", "[{}", "is not JSON"),
    ];
    for (ty, document, words) in cases {
        let outcome = rows(ty, document);
        assert!(outcome.as_ref().is_err_and(|cause| cause.contains(words)), "{document}: {outcome:?}");
    }
}
