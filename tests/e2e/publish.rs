//! Mirrors: other engines read them, they follow their mount, and they seed another database.

use std::process::Command;

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{TRANSFER, account};
use nuthatch_tests::S3;

use super::object_store::{SETTLED, connected, events, segment_rows};
use super::*;

const HASHES: &str = "SELECT table_name, hash FROM nuthatch.segments ORDER BY 1, first_block";
const MANIFEST: &str = "SELECT identity, first_block, last_block, cut_block, rows, length, hash, summary
    FROM nuthatch.segment JOIN nuthatch.feed ON id = feed ORDER BY 1, 2";

/// Returns once every mirror has all that is sealed.
fn publish(db: &mut Db, alias: &str, url: &str) {
    db.run(&format!("SELECT nuthatch.publish('{alias}', '{url}')"));
    await_mirrors(db);
}

fn await_mirrors(db: &mut Db) {
    let lagging = "SELECT alias, p.last_error FROM nuthatch.publications p JOIN nuthatch.status USING (tenant, alias)
        WHERE published_at IS NULL OR published_block IS DISTINCT FROM sealed_block";
    db.until(lagging, "");
}

fn seed(alias: &str, nest: &NestFiles, url: &str) -> String {
    format!("SELECT nuthatch.mount('{alias}', {}, seed => '{url}')", nest.argument())
}

/// What each engine makes of a table: its rows and the total of `value`.
fn read(s3: &S3, table: &str, engines: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(nuthatch_tests::tools().join("python/bin/python"));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/lake.py")).arg(table).args(engines);
    let output =
        s3.configure(&mut command).env("SPARK_LOCAL_IP", "127.0.0.1").current_dir(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect()
}

fn sealed_totals(db: &mut Db, table: &str) -> String {
    let last = format!("SELECT max(last_block) FROM nuthatch.segments WHERE table_name = '{table}'");
    db.run(&format!("SELECT count(*), sum(value) FROM t.{table} WHERE block_number <= ({last})"))
}

#[test]
fn spark_duckdb_and_delta_rs_get_the_totals_that_postgres_gives() {
    let s3 = S3::start();
    let mut rig = connected(&s3, Chain::new(CHAIN_ID), Behaviour::default(), "");
    let (holder, most, most_narrow) = (account(0).to_string(), U256::MAX.to_string(), "9".repeat(38));
    let transfer = |value: &String| Log::event(TOKEN, TRANSFER, &[holder.as_str(), holder.as_str(), value.as_str()]);
    rig.chain.mine(&[&most, &most, &most_narrow, &most_narrow].map(transfer));
    rig.mine(100, 10);
    let folder = format!("{}/mirror", rig.cluster.host());
    for (alias, url) in [("t", "s3://lake/mirror"), ("u", folder.as_str())] {
        rig.db.mount(alias, &NestFiles::token());
        rig.db.wait(alias);
        publish(&mut rig.db, alias, url);
    }
    rig.mine(100, 10);
    rig.db.wait("t");
    await_mirrors(&mut rig.db);
    let expected = sealed_totals(&mut rig.db, "token__transfer");
    assert!(expected.starts_with("1804|2315"), "{expected}");
    assert_eq!(read(&s3, "s3://lake/mirror/token__transfer", &["delta"]), [expected.as_str()]);
    assert_eq!(read(&s3, &format!("{folder}/token__transfer"), &["duckdb", "spark"]), [expected.as_str(); 2]);
}

#[test]
fn a_mirror_follows_an_outage_a_rewind_and_a_migration() {
    let mut s3 = S3::relayed();
    let mut rig = connected(&s3, Chain::new(CHAIN_ID), Behaviour::default(), "");
    let check = |s3: &S3, db: &mut Db| {
        db.wait("t");
        // The worker starts again, so an update after this time has seen all that came before it.
        let now = db.rows("SELECT nuthatch.pause(); SELECT nuthatch.resume(); SELECT clock_timestamp()").remove(2);
        db.until(&format!("SELECT published_at > '{now}' FROM nuthatch.publications"), "t");
        await_mirrors(db);
        // Each update but the first follows a checkpoint that another program has written.
        let expected = sealed_totals(db, "token__transfer");
        assert_eq!(read(s3, "s3://lake/mirror/token__transfer", &["checkpoint", "delta"]), [expected.as_str(); 2]);
    };
    rig.mine(100, 10);
    rig.db.mount("t", &NestFiles::token());
    rig.db.wait("t");
    publish(&mut rig.db, "t", "s3://lake/mirror");

    s3.cut();
    rig.mine(100, 10);
    rig.check("t");
    rig.db.until("SELECT published_block, last_error IS NOT NULL FROM nuthatch.publications", "90|t");
    s3.reconnect();
    check(&s3, &mut rig.db);

    rig.db.run("SELECT nuthatch.pause(); SELECT nuthatch.rewind('dev', 50)");
    let blocks: Vec<_> = (0..160).map(|_| rig.workload.transfers(TOKEN, 7)).collect();
    rig.chain.reorg(150, &blocks);
    rig.db.run("SELECT nuthatch.resume()");
    check(&s3, &mut rig.db);

    rig.db.run(&NestFiles::token().toml("start_block = 20").migrate("t", ", allow_breaking => true"));
    check(&s3, &mut rig.db);
}

#[test]
fn a_seeded_database_has_the_same_segments_for_a_tenth_of_the_requests() {
    let (s3, chain) = (S3::start(), Chain::new(CHAIN_ID));
    let behaviour = || Behaviour { max_range: Some(events() as u64 / 20_000), ..Behaviour::default() };
    let [mut first, mut second] = [(); 2].map(|()| connected(&s3, chain.clone(), behaviour(), &segment_rows()));
    first.mine(events() / 100, 100);
    first.db.mount("t", &NestFiles::token());
    first.db.run("CALL nuthatch.wait('t', timeout => '10 min')");
    publish(&mut first.db, "t", "s3://lake/mirror");

    second.db.run(&seed("t", &NestFiles::token(), "s3://lake/mirror"));
    second.db.wait("t");
    let [backfilled, seeded] = [&first, &second].map(|rig| rig.endpoint.traffic().calls["eth_getLogs"]);
    assert!(seeded * 10 <= backfilled, "{seeded} requests against {backfilled}");
    assert_same(&second.db.rows(MANIFEST), &first.db.rows(MANIFEST));

    // It goes on with the same cuts, and ends up needing nothing of the mirror.
    first.mine(events() / 4000, 100);
    first.db.wait("t");
    second.db.wait("t");
    assert_same(&second.db.rows(HASHES), &first.db.rows(HASHES));
    second.db.until(SETTLED, "0|t|f");
    assert_eq!(second.db.run("SELECT nuthatch.purge_store('0')"), "0");
    drop(s3);
    let totals = second.db.run("SELECT count(*), sum(value) FROM t.token__transfer WHERE tx_hash > '0x'");
    assert_eq!(totals, format!("{}|{}", first.workload.events, first.workload.total));
}

#[test]
fn seeding_takes_only_sound_files_of_the_same_tables_from_where_the_caller_may_read() {
    let mut first = Rig::indexed(Behaviour::default());
    let (folder, token) = (format!("{}/mirror", first.cluster.host()), NestFiles::token());
    first.db.run("CREATE ROLE steward IN ROLE nuthatch_admin");
    first.db.run("CREATE DATABASE second");
    first.db.run("SET ROLE steward");
    first.db.fails(&format!("SELECT nuthatch.publish('t', '{folder}')"), "pg_write_server_files");
    first.db.fails(&format!("SELECT nuthatch.set_store('{folder}')"), "pg_write_server_files");
    first.db.fails("SELECT nuthatch.publish('t', 'ftp:mirror')", "must be s3://bucket/prefix");
    first.db.run("RESET ROLE");
    publish(&mut first.db, "t", &folder);

    let mut db = first.cluster.connect("second");
    db.run("CREATE EXTENSION nuthatch");
    let fork = Chain::new(CHAIN_ID);
    fork.mine_empty(200);
    fork.reorg(150, &vec![Vec::new(); 150]);
    let forked = fork.serve(Behaviour::default());
    db.add_chain(&[&forked.url], 50);
    db.fails(&seed("t", &token, &folder), "the mirror's block 90 is not a block of chain \"dev\"");
    db.add_chain(&[&first.endpoint.url], 50);
    db.fails(&format!("SET ROLE steward; {}", seed("t", &token, &folder)), "pg_read_server_files");
    db.fails(&seed("t", &token, &format!("{folder}/nothing")), "nothing has been published");
    db.fails(&seed("t", &token.clone().toml("start_block = 5"), &folder), "none of this nest's tables");
    let file = first.db.run(&format!(
        "SELECT format('{folder}/token__transfer/%s/%s.parquet', identity, hash)
        FROM nuthatch.segment JOIN nuthatch.feed ON id = feed WHERE first_block = 31"
    ));
    let mut damaged = std::fs::read(&file).unwrap();
    damaged[100] ^= 1;
    std::fs::write(&file, damaged).unwrap();
    db.fails(&seed("t", &token, &folder), "does not match its hash");
    // Publishing again mends it.
    publish(&mut first.db, "t", &folder);

    // This database takes longer to call a block final, so the seed is ahead of it.
    db.run(&seed("t", &token.with_pairs(), &folder));
    assert!(db.notices().contains("seeded 900 rows"));
    db.until("SELECT state, last_error LIKE 'the seed reaches block 90%' FROM nuthatch.status", "stalled|t");
    first.mine(60, 10);
    db.wait("t");
    assert_same(&stored(&mut db, "t.token__transfer", "value"), &canonical(&first.chain, TOKEN));
}
