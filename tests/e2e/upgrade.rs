//! Databases that a release has stored, opened by this library.

mod catalog;
mod recorded;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use nuthatch_tests::fixture::{self, Services};
use nuthatch_tests::wait_until;

use super::*;

const UPDATE: &str = "ALTER EXTENSION nuthatch UPDATE";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The unpacked fixture of a release.
struct Release {
    version: String,
    directory: PathBuf,
}

impl Release {
    fn list_versions() -> Vec<String> {
        let archives = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("releases")).unwrap();
        let names = archives.map(|archive| archive.unwrap().file_name().into_string().unwrap());
        let versions: Vec<_> =
            names.map(|name| name.replace(".tar.xz", "")).filter(|version| version != VERSION).collect();
        assert!(!versions.is_empty());
        versions
    }

    /// Also installs its script, so that `CREATE EXTENSION` can make its catalog.
    fn unpack(cluster: &Cluster, version: &str) -> Self {
        let directory = cluster.path().join(version);
        std::fs::create_dir(&directory).unwrap();
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--file", &format!("{}/releases/{version}.tar.xz", env!("CARGO_MANIFEST_DIR"))]);
        assert!(tar.current_dir(&directory).status().unwrap().success());
        // Tests share the staged server's files, so the script appears there by an atomic rename.
        let script_path = fixture::get_script_path(cluster, version);
        let partial_path = format!("{script_path}.{:?}", std::thread::current().id());
        std::fs::copy(directory.join("install.sql"), &partial_path).unwrap();
        std::fs::rename(partial_path, script_path).unwrap();
        Self { version: version.to_owned(), directory }
    }

    fn create_extension(&self, db: &mut Db) {
        db.run(&format!("CREATE EXTENSION nuthatch VERSION '{}'", self.version));
    }
}

/// Runs a plain dump in the database `postgres`, after the roles that it names.
fn restore_dump(cluster: &Cluster, dump: &Path) {
    cluster.connect("postgres").run(
        "DO $$ BEGIN CREATE ROLE nuthatch_owner; CREATE ROLE nuthatch_reader; CREATE ROLE nuthatch_admin;
        EXCEPTION WHEN duplicate_object THEN END $$",
    );
    cluster.run("psql", &["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--file", dump.to_str().unwrap()]);
}

#[track_caller]
fn assert_digests(db: &mut Db, expected_path: &Path) {
    let expected: BTreeMap<_, _> = serde_json::from_slice(&std::fs::read(expected_path).unwrap()).unwrap();
    assert_eq!(fixture::compute_digests(db), expected);
}

/// A server with a release's fixture restored, and the chain and services that its nests use.
struct UpgradeRig {
    db: Db,
    cluster: Cluster,
    release: Release,
    chain: Chain,
    endpoint: Endpoint,
    services: Services,
}

#[derive(PartialEq)]
enum Catalog {
    /// As a plain restore makes it: of this version, and paused.
    Restored,
    /// As a server has it that ran the release until its last restart.
    Released,
}

impl UpgradeRig {
    fn start(version: &str, catalog: Catalog) -> Self {
        let services = Services::serve_on(fixture::SERVICE_PORT);
        let cluster = Cluster::start(&fixture::get_settings());
        let release = Release::unpack(&cluster, version);
        let (chain, dump) = (Chain::replay(CHAIN_ID, &release.directory), release.directory.join("dump.sql"));
        let endpoint = chain.serve(Behaviour::default());
        if catalog == Catalog::Released {
            let create = "CREATE EXTENSION IF NOT EXISTS nuthatch WITH SCHEMA nuthatch";
            let script =
                std::fs::read_to_string(&dump).unwrap().replace(create, &format!("{create} VERSION '{version}'"));
            std::fs::write(&dump, script).unwrap();
        }
        restore_dump(&cluster, &dump);
        let mut db = cluster.connect("postgres");
        db.run(&format!("UPDATE nuthatch.chain SET rpc_urls = '{{{0}}}', state_rpc_urls = '{{{0}}}'", endpoint.url));
        if catalog == Catalog::Released {
            db.run("INSERT INTO nuthatch.claim SELECT chain_id, oid::bigint FROM nuthatch.chain, pg_database WHERE datname = 'postgres'");
            cluster.control("restart");
            db = cluster.connect("postgres");
        }
        Self { db, cluster, release, chain, endpoint, services }
    }

    #[track_caller]
    fn assert_rows_are_stored(&mut self) {
        assert_digests(&mut self.db, &self.release.directory.join("expected.json"));
    }

    /// Follows a reorg of stored blocks and more blocks, repeats no finished work, and ends as a new database does.
    fn assert_indexing_continues(mut self) {
        let (confirmed, mut workload) = (self.chain.head() - fixture::FINALITY, Workload::new(2));
        fixture::wait_until_idle(&mut self.db);
        self.chain.reorg(3, &[]);
        fixture::mine_blocks(&self.chain, &mut workload, 60);
        fixture::wait_until_idle(&mut self.db);
        assert_same(&stored(&mut self.db, "ledger.token__transfer", "value"), &list_canonical_transfers(&self.chain));

        assert!(*self.endpoint.traffic().range_starts.first().unwrap() > confirmed);
        assert!(!self.services.mock.take_requests().iter().any(|path| path.starts_with("/ipfs")));
        let final_block = self.chain.head() - fixture::FINALITY;
        let expected = format!(
            "SELECT block_number FROM dex.token__note WHERE block_number BETWEEN {confirmed} + 1 AND {final_block} ORDER BY 1"
        );
        assert_eq!(self.services.get_posted_blocks(), self.db.rows(&expected));

        let mut fresh = self.create_fresh_database();
        for alias in self.db.rows("SELECT alias FROM nuthatch.status") {
            self.mount_copy(&mut fresh, &alias, "");
        }
        fresh.run(&format!("CREATE VIEW report AS {}", self.db.run("SELECT pg_get_viewdef('report')")));
        fixture::wait_until_idle(&mut fresh);
        assert_eq!(fixture::compute_digests(&mut self.db), fixture::compute_digests(&mut fresh));
        assert_same(&self.db.rows(DERIVED_STATE), &fresh.rows(DERIVED_STATE));
    }

    fn create_fresh_database(&mut self) -> Db {
        self.db.run("CREATE DATABASE fresh");
        let mut fresh = self.cluster.connect("fresh");
        fresh.run("CREATE EXTENSION nuthatch");
        fixture::add_chain(&mut fresh, &self.endpoint.url);
        fresh
    }

    /// Mounts the files of `alias` in `target`. `options` are more arguments, each after a comma.
    fn mount_copy(&mut self, target: &mut Db, alias: &str, options: &str) {
        target.run(&self.db.run(&format!(
            "SELECT format('SELECT nuthatch.mount(%L, bundle => %L, allow => %L%s)', alias, nuthatch.export(alias), allow, $${options}$$)
            FROM nuthatch.mount WHERE alias = '{alias}'"
        )));
    }
}

/// Identities, and derived values with their formats. A value that changes must change its format number.
const DERIVED_STATE: &str = "SELECT concat_ws(' ', nid, registry_hash, data_id) FROM nuthatch.nest
    UNION ALL SELECT concat_ws(' ', identity, layout) FROM nuthatch.feed
    UNION ALL SELECT concat_ws(' ', schema_name, exposure, allow) FROM nuthatch.mount
    UNION ALL SELECT concat_ws(' ', cid, slot, place) FROM nuthatch.document
    UNION ALL SELECT concat_ws(' ', schema_name, kind, name, definition, filter) FROM nuthatch.errand
    UNION ALL SELECT concat_ws(' ', schema_name, name, definition_format, definition, hex_columns) FROM nuthatch.entity
    UNION ALL SELECT concat_ws(' ', hash, cut_block, summary_format, summary) FROM nuthatch.segment ORDER BY 1";

fn list_canonical_transfers(chain: &Chain) -> Vec<String> {
    let logs = chain.logs(0..=chain.head());
    let is_transfer = |log: &&Value| text(&log["topics"][0]).starts_with("0xddf252ad");
    logs.iter().filter(is_transfer).map(row).collect()
}

#[test]
fn an_updated_database_keeps_its_rows_and_continues_indexing() {
    for version in Release::list_versions() {
        let mut rig = UpgradeRig::start(&version, Catalog::Released);
        rig.db.run(UPDATE);
        // Unlike `wait`, this view starts no worker.
        rig.db.until("SELECT state FROM nuthatch.cursors WHERE pid IS NOT NULL", "following");
        rig.assert_rows_are_stored();
        rig.assert_indexing_continues();
    }
}

#[test]
fn a_restored_dump_keeps_its_rows_and_continues_indexing() {
    for version in Release::list_versions() {
        let mut rig = UpgradeRig::start(&version, Catalog::Restored);
        rig.assert_rows_are_stored();
        rig.db.run("SELECT nuthatch.resume()");
        rig.assert_indexing_continues();
    }
}

#[test]
fn a_mirror_of_a_release_seeds() {
    for version in Release::list_versions() {
        let mut rig = UpgradeRig::start(&version, Catalog::Restored);
        let mut fresh = rig.create_fresh_database();
        rig.mount_copy(&mut fresh, "dex", &format!(", seed => '{}/mirror'", rig.release.directory.display()));
        let sealed_rows = rig.db.run("SELECT sum(rows) FROM nuthatch.segments WHERE alias = 'dex'");
        assert!(fresh.notices().contains(&format!("seeded {sealed_rows} rows")));
        fixture::wait_until_idle(&mut fresh);
        let mut expected = fixture::compute_digests(&mut rig.db);
        expected.retain(|relation, _| relation.starts_with("dex."));
        assert_eq!(fixture::compute_digests(&mut fresh), expected);
    }
}

#[test]
fn before_the_update_calls_and_reads_fail_with_the_command_and_nothing_is_written() {
    let mut rig = UpgradeRig::start("0.1.0", Catalog::Released);
    let dump = |cluster: &Cluster| {
        let script = cluster.run("pg_dump", &[]);
        script.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n")
    };
    let dump_before = dump(&rig.cluster);
    let calls = rig.db.rows(
        "SELECT format('%s %s(%s)', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT' END, oid::regproc, (
            SELECT string_agg(format(CASE prokind WHEN 'p' THEN 'NULL::%s' ELSE '(SELECT NULL::%s)' END, type::regtype), ', ')
            FROM unnest(proargtypes) AS type))
        FROM pg_proc WHERE pronamespace = 'nuthatch'::regnamespace AND provolatile <> 'i' AND proname !~ '^(duck_|fdw_handler)'",
    );
    assert!(calls.len() > 25);
    let reads =
        ["dex.token__transfer", "dex.volumes", "dex.documents", "report", "dex.received_since(0)", "nuthatch.status"]
            .map(|relation| format!("SELECT count(*) FROM {relation}"));
    for statement in calls.iter().chain(&reads) {
        rig.db.fails(statement, &format!("HINT: Run {UPDATE};"));
    }
    rig.db.run("CREATE TEMPORARY TABLE own (address text); CREATE INDEX ON own (nuthatch.checksum(address))");
    assert_eq!(rig.db.run(&format!("INSERT INTO own VALUES ('{TOKEN:#x}'); SELECT count(*) FROM own")), "1");

    rig.db.run(&format!("BEGIN; {UPDATE}; ROLLBACK"));
    rig.db.fails(&reads[0], UPDATE);
    wait_until("the probe has logged why it starts no cursor", || {
        rig.cluster.log().contains("WARNING:  database \"postgres\" has the catalog")
    });
    rig.db.until("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'nuthatch cursor'", "0");
    assert_eq!(rig.endpoint.traffic().requests, 0);
    assert!(dump(&rig.cluster) == dump_before);
}

#[test]
fn a_catalog_of_a_later_version_is_not_used() {
    let mut rig = Rig::indexed(Behaviour::default());
    rig.db.run("UPDATE pg_extension SET extversion = '0.10.0' WHERE extname = 'nuthatch'");
    rig.mine(1, 1);
    rig.db.fails("TABLE t.token__transfer", "Install nuthatch 0.10.0 on this server");
    rig.db.until("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'nuthatch cursor'", "0");
    assert_eq!(rig.db.run("SELECT indexed_block FROM nuthatch.cursor"), "100");
}

#[test]
fn the_update_is_safe_beside_readers_workers_and_a_standby() {
    let mut rig = UpgradeRig::start("0.1.0", Catalog::Released);
    let mut other_db = rig.create_fresh_database();
    other_db.mount("t", &NestFiles::token());
    other_db.wait("t");
    let other_db_pid = other_db.run("SELECT pid FROM nuthatch.cursors");
    let standby = rig.cluster.standby();
    standby.connect("postgres").fails("TABLE dex.volumes", "on the primary");
    let mut old_snapshot = rig.cluster.connect("postgres");
    old_snapshot.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");

    let query = "SELECT count(*), (SELECT sum(balance) FROM ledger.balances) FROM dex.token__transfer";
    let expected = format!("{}|0", list_canonical_transfers(&rig.chain).len());
    let (refused_count, is_updating) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for cluster in [&rig.cluster, &rig.cluster, &standby] {
            scope.spawn(|| {
                let (mut reader, mut success_count) = (cluster.connect("postgres"), 0);
                reader.run("SET nuthatch.allow_stale = on");
                wait_until("the reader has its rows", || {
                    match reader.try_rows(query) {
                        Ok(rows) => {
                            assert!(is_updating.load(Relaxed) && rows == [expected.clone()], "{rows:?}");
                            success_count += 1;
                        }
                        Err(error) => {
                            assert!(error.contains(UPDATE) && success_count == 0, "{error}");
                            refused_count.fetch_add(1, Relaxed);
                        }
                    }
                    success_count == 10
                });
            });
        }
        wait_until("the readers are running", || refused_count.load(Relaxed) > 30);
        is_updating.store(true, Relaxed);
        rig.db.run(UPDATE);
    });
    assert_eq!(old_snapshot.run(&format!("SET nuthatch.allow_stale = on; {query}")), expected);
    assert_eq!(other_db.run("SELECT pid FROM nuthatch.cursors"), other_db_pid);

    fixture::wait_until_idle(&mut rig.db);
    rig.cluster.control("stop");
    standby.control("promote");
    fixture::mine_blocks(&rig.chain, &mut Workload::new(2), 20);
    let mut promoted = standby.connect("postgres");
    promoted.wait("ledger");
    assert_same(&stored(&mut promoted, "ledger.token__transfer", "value"), &list_canonical_transfers(&rig.chain));
}
