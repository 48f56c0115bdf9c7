//! Derived state that has an unknown format number is derived again.

use nuthatch_tests::S3;

use super::*;

const OUTDATE_SUMMARIES: &str = r"UPDATE nuthatch.segment SET summary = '\xdead', summary_format = 0;
    UPDATE nuthatch.hot SET summary = '\xdead', summary_format = 99";
const SUMMARIES: &str = "SELECT feed, first_block, summary_format, summary FROM nuthatch.segment
    UNION ALL SELECT feed, first_block, summary_format, summary FROM nuthatch.hot ORDER BY 1, 2";
const DEFINITIONS: &str = "SELECT name, definition_format, definition FROM nuthatch.entity ORDER BY 1";
const RECEIVED: &str = r#"SELECT "to", sum(value) AS total FROM token__transfer GROUP BY 1"#;

fn mount_with_entities() -> Rig {
    let mut rig = Rig::new(Behaviour::default());
    rig.mine(100, 10);
    let nest = NestFiles::token()
        .with_pairs()
        .entity("received", "['to']", RECEIVED)
        .entity("receivers", "['n']", "SELECT count(*) AS n FROM received")
        .file("views/v.sql", "CREATE VIEW v AS SELECT n FROM t.receivers");
    rig.chain.mine(&[rig.workload.create_pair()]);
    rig.db.mount("t", &nest);
    rig.check("t");
    rig.db.run("SELECT nuthatch.pause(); SET search_path = t");
    rig
}

#[track_caller]
fn assert_entities_follow_a_reorg(rig: &mut Rig) {
    rig.chain.reorg(4, &[]);
    rig.mine(30, 10);
    rig.check("t");
    let expected = rig.db.rows(&format!("{RECEIVED} ORDER BY 1"));
    assert_same(&rig.db.rows("TABLE received ORDER BY 1"), &expected);
    assert_eq!(rig.db.run("TABLE v"), expected.len().to_string());
}

#[test]
fn outdated_summaries_are_derived_by_readers_and_rewritten_by_the_worker() {
    let mut rig = mount_with_entities();
    let totals = "SELECT count(*), sum(value), max(block_number) FROM token__transfer WHERE block_number > 15";
    let (expected_summaries, expected_totals) = (rig.db.rows(SUMMARIES), rig.db.run(totals));
    rig.db.run(OUTDATE_SUMMARIES);
    assert_eq!(rig.db.run(totals), expected_totals);
    assert_same(&stored(&mut rig.db, "token__transfer", "value"), &canonical(&rig.chain, TOKEN));
    assert_eq!(rig.db.run("SELECT count(*) FROM nuthatch.verify('t')"), "0");

    rig.db.run("SELECT nuthatch.resume()");
    rig.db.until(SUMMARIES, &expected_summaries.join("\n"));
    rig.db.run(&format!("SELECT nuthatch.pause(); {OUTDATE_SUMMARIES}"));
    rig.db.run("SELECT nuthatch.rewind('dev', 75), nuthatch.resume()");
    assert_entities_follow_a_reorg(&mut rig);
}

#[test]
fn outdated_summaries_are_derived_from_an_object_store() {
    let (mut rig, s3) = (mount_with_entities(), S3::start());
    s3.restart(&rig.cluster);
    rig.reconnect();
    rig.db.run("SELECT nuthatch.set_store('s3://lake/home'), nuthatch.resume()");
    rig.db.until("SELECT bytes_in_database FROM nuthatch.storage", "0");
    let expected = rig.db.run(SUMMARIES);
    rig.db.run(&format!("SELECT nuthatch.pause(); {OUTDATE_SUMMARIES}"));
    assert_same(&stored(&mut rig.db, "t.token__transfer", "value"), &canonical(&rig.chain, TOKEN));
    rig.db.run("SELECT nuthatch.resume()");
    rig.db.until(SUMMARIES, &expected);
}

#[test]
fn unreadable_plans_are_compiled_again_and_their_tables_keep_their_rows() {
    // The first is another entity's valid plan, which only its format number keeps from being run.
    let other_plan =
        "definition = (SELECT definition FROM nuthatch.entity WHERE name = 'receivers'), definition_format = 0";
    for change in [other_plan, r"definition = '\xff'"] {
        let mut rig = mount_with_entities();
        let row_versions = "SELECT string_agg(xmin::text || ctid, ',') FROM received";
        let (expected_definitions, expected_versions) = (rig.db.rows(DEFINITIONS), rig.db.run(row_versions));
        rig.db.run(&format!("UPDATE nuthatch.entity SET {change}; SELECT nuthatch.resume()"));
        rig.check("t");
        assert_eq!(rig.db.rows(DEFINITIONS), expected_definitions);
        assert_eq!(rig.db.run(row_versions), expected_versions);
        assert_entities_follow_a_reorg(&mut rig);
    }
}

#[test]
fn a_plan_that_cannot_be_compiled_again_quarantines_its_nest_until_resume() {
    let mut rig = mount_with_entities();
    rig.db.mount("other", &NestFiles::token());
    rig.db.run(
        "CREATE FUNCTION public.refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no DDL'; END $$;
        CREATE EVENT TRIGGER refuse ON ddl_command_start EXECUTE FUNCTION public.refuse();
        UPDATE nuthatch.entity SET definition_format = 0; SELECT nuthatch.resume()",
    );
    let status = "SELECT state, last_error FROM nuthatch.status WHERE alias = 't'";
    rig.db.until(status, "quarantined|could not compile its entities again: no DDL");
    rig.chain.reorg(5, &vec![Vec::new(); 6]);
    rig.check("other");
    rig.db.run("DROP EVENT TRIGGER refuse; SELECT nuthatch.resume()");
    assert_entities_follow_a_reorg(&mut rig);
}
