//! Templates and their children.

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{FACTORY, account};

use super::*;

const BORN: &str = "Born(address child)";
const LITTER: &str = "Litter(address[] children)";
const PING: &str = "Ping(uint256 n)";

fn born(parent: Address, child: u64) -> Log {
    Log::event(parent, BORN, &[&account(child).to_string()])
}

fn litter(children: std::ops::Range<u64>) -> Log {
    let mut log = Log::event(FACTORY, LITTER, &["[]"]);
    log.data[32..].copy_from_slice(&U256::from(children.end - children.start).to_be_bytes::<32>());
    log.data.extend(children.flat_map(|child| account(child).into_word()));
    log
}

fn ping(child: u64) -> Log {
    Log::event(account(child), PING, &[&child.to_string()])
}

fn family() -> NestFiles {
    NestFiles::dev()
        .contract("f", FACTORY, &[BORN, LITTER])
        .factory("f", "Litter", "children", "kid")
        .template("kid", &[BORN, PING])
}

#[test]
fn discovery_nests_and_is_undone_by_a_reorg() {
    let mut rig = Rig::new(Behaviour::default());
    let nest = family()
        .factory("f", "Born", "child", "kid")
        .toml("start = 2")
        .template("grandkid", &[PING, BORN])
        .toml("events = ['Ping']");
    rig.chain.mine(&[born(FACTORY, 1), ping(1), ping(2)]);
    rig.chain.mine(&[ping(4), born(account(2), 4), ping(2), born(FACTORY, 2), litter(2..4), ping(9)]);
    rig.chain.mine(&[ping(3), born(FACTORY, 3), born(account(9), 5), ping(5)]);
    rig.chain.mine_empty(30);
    rig.db.mount("n", &nest.factory("kid", "Born", "child", "grandkid"));
    let check = |db: &mut Db, expected: &str| {
        db.wait("n");
        let lists = [
            "n FROM n.kid__ping",
            "n FROM n.grandkid__ping",
            "discovered_block * 10 + discovered_log_index FROM n.kid__children",
        ];
        assert_eq!(lists.map(|list| db.rows(&format!("SELECT {list} ORDER BY 1")).join(",")).join(" "), expected);
    };
    check(&mut rig.db, "2,3 4 23,24");
    assert_eq!(
        rig.db.run("SELECT address, parent_address, discovered_timestamp FROM n.grandkid__children"),
        format!("{:#x}|{:#x}|1700000024", account(4), account(2))
    );
    rig.chain.mine(&[ping(7), born(FACTORY, 6), born(account(6), 7), ping(6)]);
    check(&mut rig.db, "2,3,6 4,7 23,24,341");
    rig.chain.reorg(1, &[vec![ping(6), ping(7)], vec![ping(6)]]);
    check(&mut rig.db, "2,3 4 23,24");
}

#[test]
fn many_children_are_fetched_by_topic_where_that_is_allowed() {
    let mut rig = Rig::new(Behaviour::default());
    for block in 0..40 {
        rig.chain.mine(&[vec![litter(20 * block..20 * block + 20)], (0..30).map(|i| ping(i * 30)).collect()].concat());
    }
    let expected = (0..40).map(|block| (0..30).filter(|i| i * 30 < 20 * block + 20).count()).sum::<usize>().to_string();
    rig.chain.mine_empty(FINALITY);
    rig.db.mount("n", &family());
    let mut segments = std::collections::HashSet::new();
    let cases: [fn(&mut Behaviour); 4] = [
        |_| {},
        |b| (b.needs_address, b.max_addresses) = (true, Some(150)),
        |b| (b.max_results, b.max_range) = (Some(100), Some(9)),
        |b| (b.needs_address, b.is_vague) = (true, true),
    ];
    for change in cases {
        let endpoint = rig.chain.serve(Behaviour::default());
        endpoint.behave(change);
        rig.db.add_chain(&[&endpoint.url], FINALITY);
        rig.db.run("SELECT nuthatch.rewind('dev', -1)");
        rig.db.wait("n");
        assert_eq!(rig.db.run("SELECT count(*) FROM n.kid__ping"), expected);
        assert!(endpoint.traffic().addressless > 0);
        segments.insert(rig.db.run("SELECT hash FROM nuthatch.segments ORDER BY 1"));
    }
    assert_eq!(segments.len(), 1);
}

#[test]
fn a_log_that_two_backends_number_differently_is_stored_once() {
    let mut rig = Rig::new(Behaviour { renumbers_addressless: true, ..Behaviour::default() });
    rig.chain.mine(&[litter(0..600), ping(9_000), ping(5)]);
    rig.chain.mine_empty(2 * FINALITY);
    rig.db.mount("n", &family().contract("fixed", account(9_000), &[PING]));
    rig.db.wait("n");
    assert_eq!(rig.db.run("SELECT n FROM n.fixed__ping UNION ALL SELECT n FROM n.kid__ping"), "9000\n5");
    assert!(rig.endpoint.traffic().addressless > 0);
}

#[test]
fn a_million_children_fit_and_a_runaway_factory_stops_alone() {
    let mut rig = Rig::with(Chain::new(CHAIN_ID), Behaviour::default(), "nuthatch.segment_rows = 131072");
    for block in 0..1_000 {
        rig.chain.mine(
            &[vec![litter(1_000 * block..1_000 * block + 1_000), ping(block)], rig.workload.transfers(TOKEN, 1)]
                .concat(),
        );
    }
    rig.db.mount("t", &NestFiles::token());
    rig.db.mount("n", &family());
    rig.db.wait("n");
    assert_eq!(rig.db.run("SELECT count(*), (SELECT count(*) FROM n.kid__ping) FROM n.kid__children"), "1000000|1000");
    let peak_kb = rig.worker_peak_kb();
    assert!(peak_kb < 1 << 20, "{peak_kb} kB");

    rig.db.run("ALTER SYSTEM SET nuthatch.cursor_memory = '128MB'");
    rig.db.run("SELECT pg_reload_conf()");
    rig.db.until("SHOW nuthatch.cursor_memory", "128MB");
    rig.db.fails(&family().toml("# another").mount("m"), "nuthatch.cursor_memory is 128 MB");
    rig.chain.mine(&[litter(1_000_000..1_000_001)]);
    rig.db.until("SELECT state FROM nuthatch.status WHERE alias = 'n'", "quarantined");
    rig.db.fails("SELECT count(*) FROM n.kid__ping", "children, which takes the chain past");
    rig.mine(2, 1);
    rig.check("t");
}
