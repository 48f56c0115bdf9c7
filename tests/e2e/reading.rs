//! A scan reads in slices, keeps the pages that it has decoded, and writes values in Postgres's own formats.

use fastrand::Rng;
use nuthatch_devchain::Log;
use nuthatch_devchain::workload::account;

use super::*;

#[test]
fn slices_and_kept_pages_give_a_heap_copys_rows() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.segment_rows = 40000");
    let event = "E(address indexed who, uint256 n, string note)";
    let template = Log::event(TOKEN, event, &[&TOKEN.to_string(), "0", "12345"]);
    for block in 0..900 {
        let log = |n: u64| {
            let mut log = Log { topics: vec![template.topics[0], account(n / 7).into_word()], ..template.clone() };
            log.data[24..32].copy_from_slice(&n.to_be_bytes());
            log.data[96..101].copy_from_slice(format!("{n:05}").as_bytes());
            log
        };
        rig.chain.mine(&(block * 100..(block + 1) * 100).map(log).collect::<Vec<_>>());
    }
    rig.db.mount("n", &NestFiles::dev().contract("c", TOKEN, &[event]));
    rig.db.wait("n");
    // Ordered by a key, the copy is read in whole segments.
    rig.db.run(
        "CREATE TABLE c__e AS SELECT * FROM n.c__e ORDER BY n LIMIT 100000; SET max_parallel_workers_per_gather = 0",
    );
    assert_eq!(rig.db.run("SELECT count(*) FROM c__e WHERE note::int = n"), "90000");
    for seed in seeds(150) {
        let mut rng = Rng::with_seed(seed);
        let edge = [0, 128, 1024, 8192, 16_384, 32_768, 40_000, 48_192, 80_000][rng.usize(..9)];
        let (n, width) = ((edge + rng.u64(..6)).saturating_sub(3), 1 << rng.u32(..14));
        let filter = [
            format!("n BETWEEN {n} AND {n} + {width}"),
            format!("n >= {n} AND n % {width} = 0 AND log_index < 50"),
            format!("who = '{:#x}' OR note = '{:05}'", account(n / 7), n + width),
            format!("who = '{:#x}' AND n <> {n}", account(n / 7)),
            format!("note::int % {width} = 0"),
        ];
        let (filter, limit) = (&filter[rng.usize(..filter.len())], ["3", "200", "ALL"][rng.usize(..3)]);
        let [ours, theirs] = ["n", "public"].map(|schema| {
            let rows = format!("SELECT * FROM {schema}.c__e WHERE {filter} LIMIT {limit}");
            rig.db.run(&format!("SELECT count(*), sum(hashtext(r::text)) FROM ({rows}) r"))
        });
        assert_eq!(ours, theirs, "seed {seed}: {filter} LIMIT {limit}");
    }
}

#[test]
fn a_connection_that_has_read_hot_rows_sees_them_replaced() {
    let mut rig = Rig::indexed(Behaviour::default());
    let all = stored(&mut rig.db, "t.token__transfer", "value");
    let mut old = rig.cluster.db();
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; DECLARE c CURSOR FOR TABLE t.token__transfer; MOVE 1 IN c");
    // The new batches have the blocks and the sizes of the old ones.
    for _ in 0..3 {
        rig.chain.reorg(2, &[0; 2].map(|_| rig.workload.transfers(TOKEN, 10)));
        rig.check("t");
    }
    rig.mine(50, 10);
    rig.check("t");
    assert_eq!(old.rows("FETCH ALL FROM c").len(), 999);
    assert_same(&stored(&mut old, "t.token__transfer", "value"), &all);
    old.run("COMMIT");
    assert_same(&stored(&mut old, "t.token__transfer", "value"), &canonical(&rig.chain, TOKEN));
}

#[test]
fn jsonb_and_wide_numbers_are_what_postgres_parses() {
    let mut rig = Rig::new(Behaviour::default());
    let event = "E(int256 number, (string, bool, uint8[][], string[]) one, (bool, string)[] many)";
    let (mut rng, mut expected) = (Rng::with_seed(1), Vec::new());
    for _ in 0..seeds(300).end {
        let bits = U256::from_limbs([0; 4].map(|_| rng.u64(..))) >> rng.usize(1..256);
        let round = U256::from(10).pow(U256::from(rng.u8(..40)));
        let number = alloy_primitives::I256::from_raw(if rng.bool() { bits } else { bits / round * round });
        let number = if rng.bool() { -number } else { number };
        let mut text = || Value::from(["", "a", "é€", "four", "tab\t"][rng.usize(..5)]);
        let (zeta, aa): (_, Vec<_>) = (text(), (0..70).map(|_| text()).collect());
        let (aa, ok) = (&aa[..rng.usize(..70)], rng.bool());
        let grid: Vec<Vec<_>> = (0..rng.u8(..4)).map(|_| (0..rng.u8(..40)).map(|n| n.to_string()).collect()).collect();
        let many: Vec<_> = aa.iter().map(|text| serde_json::json!([ok, text])).collect();
        let literal = |value: &Value| format!("\"{}\"", super::text(value));
        let list = |items: Vec<String>| format!("[{}]", items.join(","));
        let values = [
            number.to_string(),
            format!(
                "({}, {ok}, {}, {})",
                literal(&zeta),
                list(grid.iter().cloned().map(list).collect()),
                list(aa.iter().map(literal).collect())
            ),
            list(aa.iter().map(|text| format!("({ok}, {})", literal(text))).collect()),
        ];
        let block = rig.chain.mine(&[Log::event(TOKEN, event, &values.each_ref().map(String::as_str))]);
        let one = serde_json::json!({"zeta": zeta, "ok": ok, "grid": grid, "aa": aa});
        expected.push(format!("({block}, {number}::numeric, '{one}'::jsonb, '{}'::jsonb)", Value::from(many)));
    }
    let mut abi = alloy_json_abi::Event::parse(event).unwrap();
    abi.inputs[1]
        .components
        .iter_mut()
        .zip(["zeta", "ok", "grid", "aa"])
        .for_each(|(part, name)| part.name = name.into());
    let abi = serde_json::to_string(&[abi]).unwrap();
    rig.db.mount("n", &NestFiles::dev().contract("c", TOKEN, &[]).file("abis/c.json", &abi));
    rig.db.wait("n");
    // This function compares the stored bytes.
    let same = format!(
        "SELECT count(*) FROM n.c__e JOIN (VALUES {}) AS v (block_number, n, o, m) USING (block_number)
        WHERE record_image_eq(ROW(number, one, many), ROW(n, o, m))",
        expected.join(", ")
    );
    assert_eq!(rig.db.run(&same), expected.len().to_string());
}
