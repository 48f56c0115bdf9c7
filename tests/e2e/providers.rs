//! Each way in which an endpoint refuses or misleads.

use std::time::Duration;

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{TRANSFER, account};

use super::*;

#[test]
fn every_limit_and_fault_is_survived() {
    let cases: [fn(&mut Behaviour); 14] = [
        |b| b.max_range = Some(7),
        |b| b.max_results = Some(90),
        |b| b.max_addresses = Some(1),
        |b| b.max_batch = Some(3),
        |b| b.max_batch = Some(0),
        |b| (b.is_vague, b.max_range, b.max_batch) = (true, Some(40), Some(5)),
        |b| (b.is_vague, b.max_results, b.max_addresses) = (true, Some(500), Some(2)),
        |b| (b.requests_per_second, b.max_range) = (Some(20), Some(50)),
        |b| b.truncates_at = Some(100),
        |b| b.truncates_at = Some(137),
        |b| b.lag = (0.4, 150),
        |b| b.failures = 0.3,
        |b| b.is_sloppy = true,
        |b| b.gzip = true,
    ];
    let mut rig = Rig::with(Chain::new(CHAIN_ID).without_log_timestamps(), Behaviour::default(), "");
    for block in 0..200 {
        let logs = [
            rig.workload.transfers(TOKEN, if block == 50 { 150 } else { block % 9 }),
            Workload::new(1).transfers(account(9), 1),
        ];
        rig.chain.mine(&logs.concat());
    }
    rig.db
        .mount("t", &NestFiles::token().contract("a", account(1), &[TRANSFER]).contract("b", account(2), &[TRANSFER]));
    let mut segments = std::collections::HashSet::new();
    for (case, change) in cases.iter().enumerate() {
        let endpoint = rig.chain.serve(Behaviour::default());
        endpoint.behave(change);
        eprintln!("case {case}");
        rig.db.add_chain(&[&endpoint.url], FINALITY);
        rig.db.run("SELECT nuthatch.rewind('dev', -1)");
        nuthatch_tests::wait_until("the head is reached", || {
            rig.db.run("SELECT indexed_block, sealed_block > 100 FROM nuthatch.status") == "200|t"
        });
        rig.check("t");
        assert_eq!(
            rig.db
                .run("SELECT count(*) FROM t.token__transfer WHERE block_timestamp <> 1700000000 + 12 * block_number"),
            "0"
        );
        segments.insert(rig.db.run("SELECT hash FROM nuthatch.segments ORDER BY 1"));
    }
    assert_eq!(segments.len(), 1);
}

#[test]
fn a_lone_block_that_is_cut_short_is_read_whole() {
    for cut in [100, 137] {
        let mut rig = Rig::new(Behaviour { truncates_at: Some(cut), ..Behaviour::default() });
        rig.chain.mine_empty(20);
        rig.mine(1, 240);
        rig.chain.mine_empty(100);
        rig.db.mount("t", &NestFiles::token());
        rig.check("t");
    }
}

#[test]
fn windows_recover_from_a_jump_in_density_and_learn_an_unstated_cap() {
    for (behaviour, most) in [
        (Behaviour { max_results: Some(10_000), ..Behaviour::default() }, 40),
        (Behaviour { max_results: Some(2_000), is_vague: true, ..Behaviour::default() }, 200),
    ] {
        let mut rig = Rig::with(Chain::new(CHAIN_ID), behaviour, "nuthatch.segment_rows = 100000");
        for _ in 0..200 {
            rig.chain.mine_empty(9);
            rig.mine(1, 1);
        }
        rig.mine(1_000, 77);
        rig.db.mount("t", &NestFiles::token());
        rig.db.wait("t");
        assert_eq!(rig.db.run("SELECT count(*) FROM t.token__transfer"), "77200");
        let requests = rig.endpoint.traffic().count("eth_getLogs");
        assert!(requests <= most, "{requests} requests");
    }
}

#[test]
fn recorded_refusals_lose_nothing() {
    let Some(path) = nuthatch_devchain::find_shared("data/rpc-errors.jsonl") else { return };
    let mut rig = Rig::indexed(Behaviour::default());
    let spare = rig.chain.serve(Behaviour::default());
    for refusal in
        std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        let script =
            [(refusal["http_status"].as_u64().unwrap_or(200) as u16, text(&refusal["body"]).to_owned())].into();
        let endpoint = rig.chain.serve(Behaviour { script, ..Behaviour::default() });
        rig.db.add_chain(&[&endpoint.url, &spare.url], FINALITY);
        rig.db.run("SELECT nuthatch.rewind('dev', 70)");
        rig.check("t");
        endpoint.behave(|behaviour| assert!(behaviour.script.is_empty(), "{refusal}"));
    }
}

#[test]
fn a_cap_is_remembered_and_doctor_measures_it() {
    let limits = Behaviour {
        max_range: Some(20),
        max_addresses: Some(30),
        max_batch: Some(10),
        needs_address: true,
        ..Behaviour::default()
    };
    let mut rig = Rig::new(limits);
    rig.mine(100, 1);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
    assert_eq!(
        rig.db.run(
            "SELECT ok, head_block, max_range, max_addresses, max_batch, needs_address FROM nuthatch.doctor('dev')"
        ),
        "t|100|20|30|10|t"
    );
    rig.db.run("SELECT nuthatch.pause(), nuthatch.rewind('dev', 50)");
    rig.cluster.control("restart");
    rig.db = rig.cluster.db();
    rig.endpoint.take_traffic();
    rig.db.run("SELECT nuthatch.resume()");
    rig.check("t");
    // Three windows read fifty blocks and two confirm forty, so none was refused.
    assert_eq!(rig.endpoint.traffic().count("eth_getLogs"), 5);
}

#[test]
fn bad_endpoints_are_passed_over() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.rpc_timeout = 300ms");
    rig.mine(100, 5);
    let other_chain = Chain::new(5);
    Workload::new(5).mine_transfers(&other_chain, 300, 1);
    let bad = [
        other_chain.serve(Behaviour::default()),
        rig.chain.serve(Behaviour { latency: Duration::from_secs(600), ..Behaviour::default() }),
        rig.chain.serve(Behaviour {
            outage: Some((429, r#"{"error":{"message":"Monthly capacity limit exceeded"}}"#.into())),
            ..Behaviour::default()
        }),
        rig.chain.serve(Behaviour { pruned_below: 80, ..Behaviour::default() }),
    ];
    let urls: Vec<_> = bad.iter().chain([&rig.endpoint]).map(|endpoint| endpoint.url.as_str()).collect();
    rig.db.add_chain(&urls, FINALITY);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
    assert!(bad[2].traffic().requests <= 4 && bad[0].traffic().count("eth_getLogs") == 0);
    // The endpoint in use stops advancing, without any error.
    bad[3].behave(|behaviour| behaviour.lag = (1.0, 5));
    rig.mine(5, 1);
    rig.db.until("SELECT indexed_block, state FROM nuthatch.status", "105|following");
}

#[test]
fn a_stall_is_loud_and_shows_no_key() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.add_chain(&[&format!("{}/v2/s3cr3tk3y", rig.endpoint.url)], FINALITY);
    rig.endpoint.behave(|b| b.outage = Some((500, r#"{"error":{"message":"no backend for s3cr3tk3y"}}"#.into())));
    rig.db.until(
        "SELECT state, last_error LIKE '%no backend for ***%', nuthatch.ready() FROM nuthatch.status",
        "stalled|t|f",
    );
    rig.db.fails("CALL nuthatch.wait('t', timeout => '50 ms')", "no backend for ***");
    assert!(
        rig.db
            .run("SELECT nuthatch.metrics()")
            .contains("nuthatch_mount_state{tenant=\"default\",alias=\"t\",chain=\"dev\",state=\"stalled\"} 1\n")
    );
    rig.db.run("SELECT count(*) FROM t.token__transfer");
    assert!(rig.db.notices().contains("is stalled, and is indexed to block 100"));
    rig.db.run("SET nuthatch.stall_limit = 1");
    rig.db.fails("SELECT count(*) FROM t.token__transfer", "no backend for ***");
    assert_eq!(rig.db.run("SET nuthatch.allow_stale = on; SELECT count(*) FROM t.token__transfer"), "1000");
    assert!(
        !(rig.db.run("SELECT * FROM nuthatch.doctor('dev'), nuthatch.cursors") + &rig.cluster.log()).contains("s3cr3t")
    );
    rig.endpoint.behave(|b| b.outage = None);
    rig.check("t");
}

#[test]
fn odd_chains_and_short_answers_lose_and_double_nothing() {
    let mut rig = Rig::indexed(Behaviour::default());
    let same_index = |(i, log): (u64, Log)| Log { tx_index: Some(i / 2), log_index: Some(0), ..log };
    let mut logs = rig.workload.transfers(TOKEN, 4);
    logs.iter_mut().zip(1..).for_each(|(log, amount)| {
        (log.topics[1], log.topics[2], log.data) =
            (Default::default(), Default::default(), U256::from(amount).to_be_bytes_vec())
    });
    rig.chain.skip_height(&(0..).zip(logs).map(same_index).collect::<Vec<_>>());
    rig.check("t");

    // A lower head is not a reorg.
    rig.endpoint.behave(|b| b.lag = (1.0, 4));
    rig.check("t");
    // A node that has a block but not yet its logs is found out once the block is final.
    rig.endpoint.behave(|b| (b.lag, b.unindexed) = ((0.0, 0), (1.0, 3)));
    rig.mine(3, 2);
    rig.db.wait("t");
    assert_eq!(rig.db.run("SELECT count(*) FROM t.token__transfer WHERE block_number > 102"), "0");
    rig.endpoint.behave(|b| b.unindexed = (0.0, 0));
    rig.chain.mine_empty(FINALITY);
    rig.check("t");
    assert_eq!(rig.db.run("SELECT reorgs FROM nuthatch.cursors"), "0");
}

#[test]
fn withheld_logs_are_restored_when_final_also_while_another_mount_joins_the_tip() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.endpoint.behave(|b| b.unindexed = (1.0, 3));
    rig.mine(3, 2);
    rig.db.wait("t");
    // Its slow calls keep the new mount between its first read of the blocks that are not final and its join.
    let state = rig.chain.serve(Behaviour { latency: std::time::Duration::from_secs(2), ..Behaviour::default() });
    rig.db.run(&format!("SELECT nuthatch.add_chain('dev', state_rpc_urls => ARRAY['{}'])", state.url));
    let calls = format!("start_block = 95\n[[calls]]\nname = 'c'\ncontract = '{TOKEN}'\nsignature = 'f()'\nevery = 1");
    rig.db.mount("late", &NestFiles::token().toml(&calls));
    nuthatch_tests::wait_until("the new mount has read its logs", || state.traffic().count("eth_call") > 0);

    rig.endpoint.behave(|b| b.unindexed = (0.0, 0));
    rig.chain.mine_empty(FINALITY);
    rig.check("t");
    state.behave(|b| b.latency = std::time::Duration::ZERO);
    rig.db.wait("late");
    let expected = stored(&mut rig.db, "t.token__transfer WHERE block_number >= 95", "value");
    assert_same(&stored(&mut rig.db, "late.token__transfer", "value"), &expected);
}

#[test]
fn finality_follows_the_tag_and_never_goes_back() {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(100, 1);
    rig.db.run(&format!("SELECT nuthatch.add_chain('dev', ARRAY['{}'], finality => 'finalized')", rig.endpoint.url));
    rig.db.mount("t", &NestFiles::token());
    for (depth, expected) in [(None, "36"), (Some(0), "36"), (Some(5), "95"), (Some(50), "95")] {
        rig.endpoint.behave(|b| b.finalized_depth = depth);
        rig.check("t");
        assert_eq!(rig.db.run("SELECT finalized_block FROM nuthatch.cursors"), expected);
    }
}

#[test]
fn a_stray_message_on_a_socket_loses_nothing() {
    let mut rig = Rig::new(Behaviour { stray_every: Some(25), max_range: Some(7), ..Behaviour::default() });
    rig.db.add_chain(&[&rig.endpoint.url.replace("http", "ws")], FINALITY);
    rig.mine(400, 2);
    rig.db.mount("t", &NestFiles::token());
    rig.check("t");
}

#[test]
fn receipts_with_fewer_logs_than_were_refused_are_not_believed() {
    let mut rig = Rig::new(Behaviour { max_results: Some(90), has_bare_receipts: true, ..Behaviour::default() });
    rig.mine(1, 150);
    rig.chain.mine_empty(100);
    rig.db.mount("t", &NestFiles::token());
    rig.db.until("SELECT state FROM nuthatch.status", "stalled");
    rig.endpoint.behave(|b| b.has_bare_receipts = false);
    rig.check("t");
}

#[test]
fn logs_that_are_indexed_late_are_not_taken_for_a_cut() {
    let mut rig = Rig::new(Behaviour { unindexed: (0.5, 1), ..Behaviour::default() });
    rig.db.mount("t", &NestFiles::token());
    // Only a reply with more logs than any before it is checked.
    for logs in [60, 95, 150, 240, 380, 600, 950, 1_500, 2_400] {
        rig.db.wait("t");
        let blocks: Vec<_> = (0..3).map(|_| rig.workload.transfers(TOKEN, logs)).collect();
        rig.chain.reorg(0, &blocks);
    }
    rig.endpoint.behave(|b| b.unindexed = (0.0, 0));
    rig.chain.mine_empty(2 * FINALITY);
    rig.check("t");
    let limits = rig.db.run("SELECT limits FROM nuthatch.cursor");
    assert!(limits.contains("\"truncates_at\":null"), "{limits}");
}

#[test]
fn a_websocket_wakes_the_cursor() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run(&format!(
        "SELECT nuthatch.add_chain('dev', ARRAY['{}'], poll_interval => '1 hour')",
        rig.endpoint.url.replace("http", "ws")
    ));
    nuthatch_tests::wait_until("it has subscribed", || rig.endpoint.traffic().count("eth_subscribe") > 0);
    rig.db.wait("t");
    rig.mine(1, 1);
    rig.db.until("SELECT count(*) FROM t.token__transfer", "1001");
}

#[test]
fn only_headers_that_rows_need_are_fetched() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID).without_log_timestamps(), Behaviour::default(), "");
    let kept: Vec<_> = (0..5)
        .map(|_| {
            rig.chain.mine(&[rig.workload.swap()]);
            rig.chain.mine(&rig.workload.transfers(TOKEN, 1))
        })
        .collect();
    let head = rig.chain.mine_empty(1_000);
    rig.db.mount("t", &NestFiles::token().with_pairs().toml("filter = 'topic0'"));
    rig.check("t");
    assert_eq!(rig.endpoint.traffic().headers, kept.into_iter().chain([head - FINALITY, head]).collect());
}
