//! Real mainnet blocks, against the rows of an independent decoder.

use std::io::{BufRead, BufReader};

use nuthatch_devchain::find_shared;

use super::*;

#[test]
fn recorded_nests_give_the_expected_rows() {
    let Some(recording) = find_shared("data/mainnet") else { return };
    let (chain, cluster) = (Chain::replay(1, &recording), Cluster::start(""));
    let (endpoint, mut db) =
        (chain.serve(Behaviour { max_results: Some(10_000), ..Behaviour::default() }), cluster.db());
    db.run(&format!("SELECT nuthatch.add_chain('mainnet', ARRAY['{}'])", endpoint.url));
    for nest in ["tokens", "exotic", "dex"] {
        db.run(&format!("SELECT nuthatch.mount('{nest}', '{}')", cluster.import(&recording.join("nests").join(nest))));
        assert_expected_rows(&mut db, &chain, nest);
    }
    let first = "SELECT block_timestamp, block_time AT TIME ZONE 'UTC', _seq - log_index FROM tokens.weth__transfer WHERE block_number = 15537393 OR block_number = 17000000 ORDER BY 1 DESC LIMIT 1";
    assert_eq!(db.run(first), "1680911891|2023-04-07 23:58:11|17825792000000");
}

/// Waits for the mount of one of the recording's nests, and compares its events with the expected ones.
pub fn assert_expected_rows(db: &mut Db, chain: &Chain, nest: &str) {
    let counts = [("tokens", 5_974), ("exotic", 10_298), ("dex", 512)];
    let (_, count) = counts.into_iter().find(|(name, _)| *name == nest).unwrap();
    let log_positions: std::collections::HashSet<_> = chain
        .logs(0..=chain.head())
        .iter()
        .map(|log| {
            let hex = ["blockHash", "transactionHash", "address"].map(|key| text(&log[key])).join("|");
            format!(
                "{}|{}|{}|{hex}",
                number(&log["blockNumber"]),
                number(&log["logIndex"]),
                number(&log["transactionIndex"])
            )
        })
        .collect();
    db.wait(nest);
    let mut found = Vec::new();
    let tables = format!(
        "SELECT relname, obj_description(oid) FROM pg_class WHERE relnamespace = '{nest}'::regnamespace AND obj_description(oid) LIKE 'event %'"
    );
    for table in db.rows(&tables) {
        let (table, event) = table.split_once("|event ").unwrap();
        found.extend(rows_as_expected(db, nest, table, event.split('(').next().unwrap()));
        let own = db.rows(&format!(
            "SELECT block_number, log_index, tx_index, block_hash, tx_hash, address FROM {nest}.{table}"
        ));
        assert!(own.iter().all(|position| log_positions.contains(position)), "{table}");
    }
    let file = std::fs::File::open(find_shared(&format!("data/mainnet/expected/{nest}.jsonl.gz")).unwrap()).unwrap();
    let lines = BufReader::new(flate2::read::GzDecoder::new(file)).lines();
    let mut expected: Vec<_> =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap().to_string()).collect();
    expected.sort();
    found.sort();
    assert_eq!(expected.len(), count);
    assert_same(&found, &expected);
    assert!(db.number(&format!("SELECT sum(rows) FROM nuthatch.segments WHERE alias = '{nest}'")) > 0.0);
}

/// A table's rows as the expected files have them: integers as strings and tuples as arrays.
fn rows_as_expected(db: &mut Db, nest: &str, table: &str, event: &str) -> Vec<String> {
    let arguments = db.run(&format!(
        "SELECT coalesce(string_agg(CASE WHEN atttypid IN ('bool'::regtype, 'jsonb'::regtype) THEN quote_ident(attname) ELSE quote_ident(attname) || '::text' END, ', ' ORDER BY attnum), '')
        FROM pg_attribute WHERE attrelid = '{nest}.{table}'::regclass AND attnum > 9"
    ));
    let contract = table.split("__").next().unwrap();
    let rows = db.rows(&format!(
        "SELECT jsonb_build_object('contract', '{contract}', 'event', '{event}', 'block_number', block_number, 'log_index', log_index, 'args', jsonb_build_array({arguments})) FROM {nest}.{table}"
    ));
    let positional = |line: &String| {
        let mut row: Value = serde_json::from_str(line).unwrap();
        for argument in row["args"].as_array_mut().unwrap().iter_mut().filter(|argument| argument.is_object()) {
            *argument = member_names(nest, argument).iter().map(|name| argument[name].clone()).collect();
        }
        row.to_string()
    };
    rows.iter().map(positional).collect()
}

/// The members, in order, of the tuple in a nest's ABIs that has this object's keys.
fn member_names(nest: &str, object: &Value) -> Vec<String> {
    let abis = std::fs::read_dir(find_shared(&format!("data/mainnet/nests/{nest}/abis")).unwrap()).unwrap();
    let entries = abis
        .flat_map(|abi| serde_json::from_slice::<Vec<Value>>(&std::fs::read(abi.unwrap().path()).unwrap()).unwrap());
    let inputs =
        entries.filter(|entry| entry["type"] == "event").flat_map(|entry| entry["inputs"].as_array().unwrap().clone());
    let mut tuples = inputs.filter_map(|input| {
        Some(input["components"].as_array()?.iter().map(|member| text(&member["name"]).to_owned()).collect::<Vec<_>>())
    });
    tuples
        .find(|names| {
            names.len() == object.as_object().unwrap().len() && names.iter().all(|name| object.get(name).is_some())
        })
        .unwrap()
}

#[test]
fn the_readme_works() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let (chain, cluster) = (Chain::new(1), Cluster::start(""));
    let weth = "0xC02aaA39b223FE8D0A0e5C4F27eAD9083C756Cc2".parse().unwrap();
    chain.mine_empty(5_000_000);
    chain.mine(&Workload::new(1).transfers(weth, 50));
    let endpoint = chain.serve(Behaviour::default());
    let readme = std::fs::read_to_string(root.join("README.md")).unwrap();
    let sql = readme.split("```sql\n").skip(1).map(|block| block.split("```").next().unwrap()).collect::<String>();
    let sql = sql
        .replace("https://my-node.example", &endpoint.url)
        .replace("/srv/nests/weth", &cluster.import(&root.join("examples/weth")));
    let mut db = cluster.connect("postgres");
    let results: Vec<_> = sql.split_terminator(";\n").map(|statement| db.rows(statement)).collect();
    assert_eq!(results.last().unwrap().len(), 10);
}
