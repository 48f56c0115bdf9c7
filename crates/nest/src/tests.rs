use super::*;

const HEAD: &str = "[nest]\nname = 'n'\nchain = 'dev'\nchain_id = 1\n";
const CONTRACT: &str =
    "[[contracts]]\nalias = 'c'\naddress = '0x00000000000000000000000000000000000000aa'\nabi = 'a.json'\n";
const TRANSFER: &str = r#"["event Transfer(address indexed from, address indexed to, uint value)"]"#;

fn load(toml: &str, abi: &str) -> Result<Nest> {
    let files = [("nuthatch.toml", toml), ("a.json", abi)];
    Nest::load(&Package::from_files(files.map(|(path, content)| (path.to_owned(), content.into())))?)
}

fn nest(extra: &str, abi: &str) -> Nest {
    load(&format!("{HEAD}{CONTRACT}{extra}"), abi).unwrap()
}

#[test]
fn every_form_of_an_abi_gives_the_same_data() {
    let json = r#"[{"type":"constructor","stateMutability":"undefined"},{"type":"event","name":"Transfer","inputs":[
        {"name":"from","type":"address","indexed":true},{"name":"to","type":"address","indexed":true},
        {"name":"value","type":"uint256"}]}]"#;
    let forms = [
        json.to_owned(),
        format!(r#"{{"abi":{json},"bytecode":{{}}}}"#),
        format!("\u{feff}{}", json.replace('\n', "\r\n")),
    ];
    let expected = nest("", TRANSFER);
    assert!(expected.tables[0].feed.matchers()[0].event.topic0.to_string().starts_with("0xddf252ad"));
    for form in forms {
        let found = nest("", &form);
        assert_eq!(found.data_id, expected.data_id);
        assert_ne!(found.nid, expected.nid);
    }
}

#[test]
fn only_what_changes_rows_changes_the_data_identity() {
    let plain = nest("", TRANSFER).data_id;
    assert_eq!(nest("# a comment\nevents = ['Transfer']", TRANSFER).data_id, plain);
    assert_eq!(load(&format!("{HEAD}{}", CONTRACT.replace("'c'", "'d'")), TRANSFER).unwrap().data_id, plain);
    assert_ne!(nest("start_block = 1", TRANSFER).data_id, plain);
    assert_ne!(nest("", &TRANSFER.replace("uint value", "uint indexed value")).data_id, plain);
    assert_ne!(load(&format!("{}{CONTRACT}", HEAD.replace('1', "2")), TRANSFER).unwrap().data_id, plain);
}

#[test]
fn names_fit_postgres() {
    let long = "x".repeat(70);
    let abi = format!(
        r#"["event URI(string indexed poolId, uint8, uint32 xmin, int32 address, bool A, bool a, bool {long}1, bool {long}2)",
            "event Paid(uint a)", "event Paid((uint a) t)", "event Hidden(uint a) anonymous"]"#
    );
    let nest = nest("", &abi);
    let tables: Vec<_> = nest.tables.iter().map(|table| table.name.as_str()).collect();
    let suffix = |signature: &str| alloy_primitives::keccak256(signature).to_string()[2..6].to_owned();
    let paid = ["Paid(uint256)", "Paid((uint256))"].map(|signature| format!("c__paid_{}", suffix(signature)));
    assert_eq!(tables, ["c__u_r_i", &paid[0], &paid[1]]);
    let columns: Vec<_> =
        nest.tables[0].feed.layout.columns[9..].iter().map(|c| (c.name.as_str(), c.ty.sql())).collect();
    let expected = [
        ("poolid_hash", "text"),
        ("arg1", "integer"),
        ("xmin_", "bigint"),
        ("address_", "integer"),
        ("a", "boolean"),
        ("a_", "boolean"),
    ];
    assert_eq!(columns[..6], expected);
    assert_eq!((columns[6].0.len(), columns[7].0.len()), (63, 63));
    assert_ne!(columns[6], columns[7]);
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let template = "[[templates]]\nname = 't'\nabi = 'a.json'\n[[factories]]\ntemplate = 't'\nevent = 'Transfer'\n";
    let deep = format!(r#"["event E(uint{} a)"]"#, "[]".repeat(40));
    let cases = [
        ("events = ['Tranfer']", TRANSFER, "nuthatch.toml, line 9: \"Tranfer\" is not an event of a.json"),
        ("startBlock = 5", TRANSFER, "line 9: key \"startBlock\" is misspelled"),
        ("start_block = -5", TRANSFER, "line 9: -5 is not a block number"),
        ("[[alerts]]\nurl = 'x'", TRANSFER, "line 9: section [alerts] is not supported"),
        ("", "[\n{", "a.json, line 2: is not JSON"),
        ("", r#"["event E(uint7 a)"]"#, "a.json: entry 1 is not a valid event: \"uint7\""),
        ("", &deep, "nests deeper than 32"),
        (&format!("{template}watch = 'c'\nchild_param = 'value'"), TRANSFER, "line 16: \"value\" cannot announce"),
        (&format!("{template}watch = 't'\nchild_param = 'to'"), TRANSFER, "line 10: \"t\" is discovered in a circle"),
    ];
    for (extra, abi, expected) in cases {
        let error = load(&format!("{HEAD}{CONTRACT}{extra}"), abi).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let outside = load(&format!("{HEAD}{}", CONTRACT.replace("a.json", "../a.json")), TRANSFER).unwrap_err();
    assert!(outside.to_string().contains("not a path inside the nest"));
    assert_eq!(nest("colour = 1", TRANSFER).warnings, ["nuthatch.toml, line 9: unknown key \"colour\" has no effect"]);
}

const CALL: &str = "[[calls]]\nname = 'b'\non = 'c__transfer'\ncontract_column = '{address}'\n\
    signature = 'balanceOf(address) returns (uint256 balance)'\nargs = ['{to}']\n";
const SAMPLE: &str =
    "[[calls]]\nname = 's'\ncontract = '0x00000000000000000000000000000000000000bb'\ncalldata = '0x18160ddd'\n";
const HANDLER: &str = "[[handlers]]\nname = 'h'\ncomponent = 'a.json'\ninputs = ['c__transfer']\n\
    columns = [{ name = 'Address', type = 'uint256' }, { name = 'note', type = 'json' }]\n";

/// The names and types of a table's columns after the implicit ones.
fn own_columns(table: &Table) -> String {
    let columns: Vec<_> = table.feed.layout.columns[9..].iter().map(|c| format!("{} {}", c.name, c.ty.sql())).collect();
    columns.join(", ")
}

#[test]
fn a_derived_feed_is_named_by_its_inputs_alone() {
    let last = |extra: &str, abi: &str| nest(extra, abi).tables.last().unwrap().feed.id;
    let events = nest("", TRANSFER).tables[0].feed.id;
    let changes = [
        (CALL, "{to}", "{from}"),
        (CALL, "{address}", "to"),
        (CALL, "balanceOf", "nonces"),
        (CALL, "uint256", "uint128"),
        (CALL, "balance)", "amount)"),
        (CALL, "[[calls]]", "start_block = 5\n[[calls]]"),
        (SAMPLE, "ddd'", "ddd'\nevery = 5"),
        (SAMPLE, "ddd'", "ddd'\nstart = 5"),
        (SAMPLE, "ddd'", "dde'"),
        (SAMPLE, "bb'", "bc'"),
        (HANDLER, "'json'", "'string'"),
        (HANDLER, "[[handlers]]", "[extract]\ntx_from = true\n[[handlers]]"),
    ];
    for (section, from, to) in changes {
        assert_eq!(nest(section, TRANSFER).tables[0].feed.id, events);
        assert_eq!(last(&section.replacen("name = '", "name = 'other_", 1), TRANSFER), last(section, TRANSFER));
        assert_ne!(last(&section.replace(from, to), TRANSFER), last(section, TRANSFER), "{to}");
    }
    assert_eq!(last(&format!("{SAMPLE}{CALL}"), TRANSFER), last(CALL, TRANSFER));
    assert_eq!(
        last(&SAMPLE.replace("calldata = '0x18160ddd'", "signature = 'totalSupply()'"), TRANSFER),
        last(SAMPLE, TRANSFER)
    );
    // The ABI file stands in for the component, and a space changes only its bytes.
    assert_ne!(last(HANDLER, &format!("{TRANSFER} ")), last(HANDLER, TRANSFER));
}

#[test]
fn each_source_has_its_tables() {
    let abi = r#"["event Transfer(address indexed from, address indexed to, uint value)", "function pay(uint tx_from) external",
        {"type":"function","name":"payAll","inputs":[{"name":"","type":"address[]"}]}]"#;
    let found = nest(&format!("[extract]\ntop_level_calls = true\ntx_from = true\n{CALL}{HANDLER}"), abi);
    let tables: Vec<_> = found.tables.iter().map(|table| format!("{}: {}", table.name, own_columns(table))).collect();
    let expected = [
        "c__transfer: from text, to text, value numeric, tx_from text",
        "c__call_pay: tx_from numeric, tx_from_ text",
        "c__call_pay_all: arg0 jsonb, tx_from text",
        "calls_raw: selector text, input text, tx_from text",
        "b: calldata text, result text, reverted boolean, content_address text, balance numeric",
        "h: address_ numeric, note jsonb",
    ];
    assert_eq!(tables, expected);
    assert!(found.needs_state() && !nest(HANDLER, abi).needs_state());
    assert_eq!(load(&format!("{HEAD}[extract]\nblocks = true"), "").unwrap().table_names(), ["blocks"]);
}

#[test]
fn what_is_no_feed_is_checked_and_exposed() {
    let extra = "[handlers.capabilities]\nhttp = ['API.example.com']\n\
        [[ipfs]]\nname = 'Docs'\non = 'c__posted'\ncid_column = '{tokenURI}'\n\
        [ipfs.rows]\ntable = 'items'\nmax_rows = 5\ncolumns = [{ name = 'CID', type = 'u64' }]\n\
        [[webhooks]]\nname = 'w'\ntable = 'c__posted'\nurl = 'https://example.com/x'\nsince = '12'";
    let abi = TRANSFER.replace(']', r#", "event Posted(uint id, string tokenURI)"]"#);
    let found = nest(&format!("{HANDLER}{extra}"), &abi);
    assert_eq!(found.data_id, nest("", &abi).data_id);
    assert_eq!(found.table_names(), ["c__transfer", "c__posted", "h", "docs", "items"]);
    assert_eq!(found.annotators[0].capabilities.http, ["api.example.com"]);
    let documents = &found.documents[0];
    assert_eq!(documents.source.feed.layout.fields[documents.cid_field].name, "tokenuri");
    let column = DocumentColumn { key: "CID".into(), name: "cid_".into(), ty: nuthatch_model::DocumentType::U64 };
    assert_eq!(documents.rows.as_ref().unwrap().columns, [column]);
    assert_eq!((found.webhooks[0].since, found.webhooks[0].batch_max), (Since::Block(12), 50));
}

#[test]
fn a_mistake_in_a_source_is_named_with_its_place() {
    let hook = "[[webhooks]]\nname = 'w'\ntable = 'c__transfer'\nurl = 'https://example.com'\n";
    let cases = [
        (CALL.replace("'b'", "'C__transfer'"), "line 10: \"C__transfer\" is the name of another table"),
        (CALL.replace("c__transfer", "c__paid"), "line 11: \"c__paid\" is not an event table"),
        (CALL.replace("{to}", "{value}"), "line 14: \"{value}\" has type uint256, not address"),
        (CALL.replace("{to}", "{too}"), "is not a stored column of c__transfer"),
        (CALL.replace("{to}", "five"), "is not a value of type address"),
        (CALL.replace("['{to}']", "[]"), "takes 1 arguments, and args has 0"),
        (CALL.replace("returns", "gives"), "\"gives\" follows the parameters"),
        (CALL.replace("on = 'c__transfer'", ""), "names a column of no table"),
        (format!("{CALL}every = 5"), "5 has no meaning beside on"),
        (format!("{SAMPLE}every = 0"), "0 is not a number of blocks"),
        (SAMPLE.replace("0ddd", ""), "is not calldata"),
        (HANDLER.replace("'json'", "'uint[]'"), "is not a type of column"),
        (HANDLER.replace("a.json", "h.wasm"), "is not a file of the nest"),
        (format!("{HANDLER}capabilities = {{ http = ['https://a.b'] }}"), "is not a host name"),
        (format!("{HANDLER}capabilities = {{ sockets = true }}"), "unknown field `sockets`"),
        ("[extract]\ntraces = true".to_owned(), "line 10: traces and state cannot be extracted"),
        ("[extract]\nl1_blocks = true".to_owned(), "chain 1 have no L1 block number"),
        ("[extract]\nselectors = ['0x12']".to_owned(), "is not a selector"),
        ("[[ipfs]]\nname = 'd'\non = 'c__transfer'\ncid_column = 'to'".to_owned(), "cannot hold a CID"),
        (format!("{hook}finality = 'tip'"), "is not a finality of webhooks"),
        (hook.replace("https", "ftp"), "line 12: url is not an HTTP URL"),
    ];
    for (extra, expected) in cases {
        let error = load(&format!("{HEAD}{CONTRACT}{extra}"), TRANSFER).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
