//! Many nests and many chains in one database.

use nuthatch_devchain::workload::{TRANSFER, account};

use super::*;

#[test]
fn a_hundred_nests_cost_at_the_tip_what_one_does() {
    let mut rig = Rig::indexed(Behaviour::default());
    let cost = |rig: &mut Rig, blocks: usize| {
        rig.db.wait("t");
        rig.db.run("SELECT nuthatch.pause()");
        rig.db.until("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'nuthatch cursor'", "0");
        for _ in 0..blocks {
            rig.chain.mine(&[rig.workload.transfers(TOKEN, 1), Workload::new(1).transfers(account(50), 1)].concat());
        }
        rig.endpoint.take_traffic();
        rig.db.run("SELECT nuthatch.resume()");
        rig.db.until(
            "SELECT DISTINCT state, indexed_block FROM nuthatch.status",
            &format!("following|{}", rig.chain.head()),
        );
        let traffic = rig.endpoint.take_traffic();
        (traffic.count("eth_getLogs"), traffic.requests)
    };
    rig.db.run(&format!(
        "SELECT nuthatch.add_chain('dev', ARRAY['{}'], finality => '1000', poll_interval => '1 hour')",
        rig.endpoint.url
    ));
    let alone = cost(&mut rig, 3);
    assert_eq!((alone.0, cost(&mut rig, 45)), (1, alone));
    for n in 1..100 {
        rig.db.mount(&format!("n{n}"), &NestFiles::dev().contract("token", account(n), &[TRANSFER]));
    }
    rig.db.until("SELECT nuthatch.ready()", "t");
    assert_eq!(cost(&mut rig, 3), alone);
    assert_same(&stored(&mut rig.db, "n50.token__transfer", "value"), &canonical(&rig.chain, account(50)));
}

#[test]
fn a_late_nest_does_not_hold_up_the_tip_or_fetch_what_is_held() {
    let mut rig = Rig::indexed(Behaviour::default());
    let alone = rig.db.run("SELECT hash FROM nuthatch.segments ORDER BY 1");
    rig.endpoint.behave(|behaviour| behaviour.pruned_below = 90);
    rig.db.mount("late", &NestFiles::token().contract("other", account(1), &[TRANSFER]));
    rig.db.until(
        "SELECT alias, state, last_error ~ 'pruned' FROM nuthatch.status ORDER BY 1",
        "late|stalled|t\nt|following|NULL",
    );
    rig.mine(5, 1);
    rig.check("t");
    assert_eq!(rig.db.run("SELECT count(*) FROM late.token__transfer"), "0");
    rig.endpoint.behave(|behaviour| behaviour.pruned_below = 0);
    rig.check("late");
    assert_eq!(rig.db.run("SELECT hash FROM nuthatch.segments WHERE alias = 'late' ORDER BY 1"), alone);
    assert_eq!(rig.db.run("SELECT count(*) FROM nuthatch.segment_file"), "3");
}

#[test]
fn one_chain_failing_leaves_another_moving() {
    let mut rig = Rig::indexed(Behaviour::default());
    let side = Chain::new(5);
    Workload::new(5).mine_transfers(&side, 100, 10);
    let endpoint = side.serve(Behaviour::default());
    rig.db.mount(
        "s",
        &NestFiles::on("side", 5).toml(&format!("rpc_urls = ['{}']", endpoint.url)).contract(
            "token",
            TOKEN,
            &[TRANSFER],
        ),
    );
    assert!(rig.db.notices().contains("added chain \"side\""));
    rig.db.wait("s");
    side.reorg(90, &vec![Vec::new(); 95]);
    rig.db.until("SELECT chain, state FROM nuthatch.cursors ORDER BY 1", "dev|following\nside|failed");
    rig.mine(5, 1);
    rig.check("t");
    assert_eq!(rig.db.run("SELECT nuthatch.ready()"), "f");
}
