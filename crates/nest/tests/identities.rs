//! Identities and layouts are stored in databases and mirrors. `identities.txt` has those that 0.1.0
//! computed, and no later version may compute others: a changed one makes users index their history again.

use std::path::Path;

use alloy_primitives::hex;
use nuthatch_model::SegmentHash;
use nuthatch_nest::{Exposure, Nest, Package};

/// Each as a key of `[nest]` and a key of `[extract]`.
const VARIANTS: [(&str, &str); 3] = [
    ("", "blocks = true"),
    ("block_timestamps = false", "l1_blocks = true"),
    ("block_timestamps = \"lazy\"", "tx_from = true"),
];

#[test]
fn identities_and_layouts_are_those_of_the_first_release() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let package = Package::from_directory(&directory.join("identities")).unwrap();
    let actual: Vec<_> =
        VARIANTS.into_iter().flat_map(|variant| list_identities(&load_variant(&package, variant))).collect();
    let expected = std::fs::read_to_string(directory.join("identities.txt")).unwrap();
    actual.iter().zip(expected.lines()).for_each(|(actual, expected)| assert_eq!(actual, expected));
    assert_eq!(actual.len(), expected.lines().count());
}

#[test]
fn stored_exposures_keep_their_encoding() {
    let allowlist = r#"{"allowlist":[{"name":"q","sql":"SELECT {a}, {n}","params":{"a":"address","n":"int"}}]}"#;
    for stored in [r#""open""#, r#""deny""#, allowlist] {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Exposure>(stored).unwrap()).unwrap(), stored);
    }
}

fn load_variant(package: &Package, (nest_key, extract_key): (&str, &str)) -> Nest {
    let files = package.files().map(|(path, content)| {
        let text = String::from_utf8_lossy(content)
            .replace("[nest]", &format!("[nest]\n{nest_key}"))
            .replace("[extract]", &format!("[extract]\n{extract_key}"));
        (path.to_owned(), text.into_bytes())
    });
    Nest::load(&Package::from_files(files).unwrap()).unwrap()
}

fn list_identities(nest: &Nest) -> Vec<String> {
    let mut lines = Vec::new();
    for table in &nest.tables {
        for feed in table.feeds() {
            let layout_hash = SegmentHash::of(&serde_json::to_vec(&feed.layout).unwrap());
            lines.push(format!("table {} {} layout {:.16}", table.name, feed.id, layout_hash.to_string()));
        }
    }
    lines.extend(nest.documents.iter().map(|one| format!("ipfs {} {}", one.name, hex::encode(one.identity()))));
    lines.extend(nest.annotators.iter().map(|one| format!("handler {} {}", one.name, hex::encode(one.identity()))));
    lines.extend(nest.webhooks.iter().map(|one| format!("webhook {} {}", one.name, hex::encode(one.identity()))));
    lines.extend([
        format!("registry {}", nest.registry),
        format!("data {}", nest.data_id),
        format!("nest {}", nest.nid),
    ]);
    lines
}
