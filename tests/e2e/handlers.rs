//! `[[handlers]]`: the examples as a real toolchain builds them, and components that misbehave.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nuthatch_devchain::Log;
use nuthatch_devchain::workload::{TRANSFER, account};
use nuthatch_tests::{Mock, components, tools};

use super::*;

const KILL: &str = "SELECT pg_terminate_backend(pid) FROM nuthatch.cursors";

/// Writes a nest whose table `copied` comes from a component, and returns its path.
fn nest(rig: &Rig, name: &str, component: &[u8], capabilities: &str) -> String {
    let folder = rig.cluster.path().join(name);
    NestFiles::token()
        .toml("[[handlers]]\nname = 'copied'\ncomponent = 'handler.wasm'\ninputs = ['token__transfer']")
        .toml("columns = [{ name = 'value', type = 'uint256' }]")
        .toml(&format!("[handlers.capabilities]\n{capabilities}"))
        .save(&folder);
    std::fs::write(folder.join("handler.wasm"), component).unwrap();
    folder.display().to_string()
}

fn mount(alias: &str, path: &str, allow: &str) -> String {
    format!("SELECT nuthatch.mount('{alias}', '{path}', allow => '{allow}')")
}

/// Replaces up to five blocks with more, and sometimes kills the worker.
fn upset(rig: &mut Rig, rng: &mut fastrand::Rng) {
    let depth = rng.u64(..6);
    let blocks: Vec<_> = (0..=depth + rng.u64(..3)).map(|_| rig.workload.transfers(TOKEN, rng.usize(..8))).collect();
    rig.chain.reorg(depth, &blocks);
    if rng.u8(..5) == 0 {
        rig.db.run(KILL);
    }
}

fn wait_for_annotations(rig: &mut Rig, alias: &str) {
    rig.db.wait(alias);
    let done = format!("SELECT done_block FROM nuthatch.late_tables WHERE alias = '{alias}'");
    rig.db.until(&done, &rig.chain.head().to_string());
}

#[test]
fn a_pure_handler_feeds_an_entity_through_reorgs_and_kills() {
    let (mut rig, mut rng) = (Rig::new(Behaviour::default()), fastrand::Rng::with_seed(1));
    rig.mine(60, 10);
    let path = rig.cluster.import(&tools().join("handlers/ledger"));
    rig.db.run(&mount("l", &path, "{}"));
    for _ in 0..20 {
        upset(&mut rig, &mut rng);
        rig.check("l");
        let expected = rig.db.rows(
            r#"SELECT account, sum(amount) FROM l.token__transfer,
            LATERAL (VALUES ("from", -value), ("to", value)) AS entry (account, amount) GROUP BY 1 ORDER BY 1"#,
        );
        assert_same(&rig.db.rows("SELECT account, balance FROM l.balances ORDER BY 1"), &expected);
    }
    assert_eq!(rig.db.run("SELECT count(*) > 0 FROM nuthatch.segments WHERE table_name = 'ledger'"), "t");
}

#[test]
fn annotations_follow_their_sources_through_reorgs_kills_and_a_rewind() {
    let (mut rig, mut rng) = (Rig::new(Behaviour::default()), fastrand::Rng::with_seed(2));
    rig.mine(100, 10);
    let path = nest(&rig, "nest", &components::remembers(), "key_value = true");
    rig.db.run(&mount("a", &path, r#"{"key_value": true}"#));
    for round in 0..20 {
        upset(&mut rig, &mut rng);
        if round == 10 {
            rig.db.run("SELECT nuthatch.rewind('dev', 45)");
        }
        wait_for_annotations(&mut rig, "a");
        assert_same(&stored(&mut rig.db, "a.copied", "value"), &canonical(&rig.chain, TOKEN));
    }
    assert_eq!(rig.db.run("SELECT encode(key || value, 'escape') FROM nuthatch.handler_state"), "seenyes");
}

#[test]
fn labels_are_retried_and_remembered_until_a_reorg_takes_them_back() {
    let asked = AtomicUsize::new(0);
    let service = Mock::serve(move |path, _| match asked.fetch_add(1, Relaxed) {
        0..3 => (503, String::new()),
        _ => (200, format!("at {path}")),
    });
    let host = service.url.trim_start_matches("http://");
    let mut rig = Rig::new(Behaviour::default());
    let path = rig.cluster.import(&tools().join("handlers/labels"));
    let manifest = format!("{path}/nuthatch.toml");
    std::fs::write(&manifest, std::fs::read_to_string(&manifest).unwrap().replace("labels.example", host)).unwrap();
    let to = |n: u64| Log::event(TOKEN, TRANSFER, &[&account(0).to_string(), &account(n).to_string(), "1"]);
    for n in 0..30 {
        rig.chain.mine(&[to(n % 5)]);
    }
    let allow = format!(r#"{{"http":["{host}"],"key_value":true}}"#);
    rig.db.fails(&mount("l", &path, r#"{"key_value": true}"#), &format!("allow => '{allow}'"));
    assert!(service.take_requests().is_empty());
    rig.db.run(&mount("l", &path, &allow));
    let requests_for = |rig: &mut Rig, rows: u32| {
        wait_for_annotations(rig, "l");
        let labelled = "SELECT count(*), bool_and(label = 'at /labels/' || account) FROM l.labels";
        assert_eq!(rig.db.run(labelled), format!("{rows}|t"));
        service.take_requests().len()
    };
    assert_eq!(requests_for(&mut rig, 30), 3 + 5);
    assert_eq!(rig.db.run(&format!("SELECT count(*) FROM l.labels WHERE account = '{}'", account(1))), "6");

    rig.cluster.crash();
    rig.db = rig.cluster.db();
    rig.chain.mine(&[to(1), to(9)]);
    assert_eq!(requests_for(&mut rig, 32), 1);
    rig.chain.reorg(1, &[Vec::new(), vec![to(9)], vec![to(2)]]);
    assert_eq!(requests_for(&mut rig, 32), 1);

    // The approval, the annotations and the state all carry over.
    std::fs::write(&manifest, std::fs::read_to_string(&manifest).unwrap() + "# changed\n").unwrap();
    rig.db.run(&format!("SELECT nuthatch.migrate('l', '{path}')"));
    rig.chain.mine(&[to(9)]);
    assert_eq!(requests_for(&mut rig, 33), 0);
}

#[test]
fn a_component_gets_only_what_was_asked_for_and_approved() {
    let mut rig = Rig::new(Behaviour::default());
    let (pass, remembers) = (components::pass_through(), components::remembers());
    let cases = [
        (&components::imports_http(), "", r#"{"http": ["a.invalid"]}"#, "without the capability \"http\""),
        (&remembers, "", r#"{"key_value": true}"#, "without the capability \"key_value\""),
        (&b"\0asm".to_vec(), "", "{}", "handler \"copied\""),
        (&remembers, "key_value = true", "{}", r#"allow => '{"key_value":true}'"#),
        (&pass, "http = ['a.invalid']", r#"{"webhooks": ["a.invalid"]}"#, "HTTP requests to a.invalid"),
        (&pass, "folder = 'lists'", "{}", r#"{"folders":{"lists":"/path/to/folder"}}"#),
        (&pass, "", r#"{"sockets": true}"#, "allow is not valid"),
    ];
    for (component, capabilities, allow, expected) in cases {
        let path = nest(&rig, "nest", component, capabilities);
        rig.db.fails(&mount("h", &path, allow), expected);
    }
    let folders = format!(r#"{{"folders": {{"lists": "{}/nest"}}}}"#, rig.cluster.host());
    let by_files = format!("SELECT nuthatch.mount('h', {}, allow => '{folders}')", NestFiles::token().argument());
    rig.db.run("CREATE ROLE operator IN ROLE nuthatch_admin; SET ROLE operator");
    rig.db.fails(&by_files, "pg_read_server_files");
    rig.db.run("RESET ROLE; GRANT pg_read_server_files TO operator; SET ROLE operator");
    let path = nest(&rig, "nest", &pass, "folder = 'lists'");
    rig.db.run(&mount("h", &path, &folders));
    rig.mine(3, 2);
    rig.db.until("SELECT count(*) FROM h.copied", "6");
}

#[test]
fn a_trap_a_loop_or_a_hog_stops_only_its_own_nest() {
    let mut rig = Rig::indexed(Behaviour::default());
    let pid = rig.db.run("SELECT pid FROM nuthatch.cursors");
    for (n, component) in [components::trap(), components::endless_loop(), components::memory_hog()].iter().enumerate()
    {
        for (kind, capabilities) in [("pure", ""), ("effectful", "key_value = true")] {
            let alias = format!("{kind}{n}");
            let path = nest(&rig, &alias, component, capabilities);
            rig.db.run(&mount(&alias, &path, r#"{"key_value": true}"#));
            let state =
                format!("SELECT state, last_error LIKE '%at block%' FROM nuthatch.status WHERE alias = '{alias}'");
            rig.db.until(&state, "quarantined|t");
            rig.mine(2, 3);
            rig.check("t");
        }
    }
    assert_eq!(rig.db.run("SELECT pid FROM nuthatch.cursors"), pid);
}
