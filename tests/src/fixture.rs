//! What `make fixture` and the upgrade tests share. A fixture is a database that a release has stored, as
//! `tests/releases/VERSION.tar.xz`, which has:
//!
//! - `install.sql`, the release's extension script;
//! - `dump.sql`, a plain dump, and `expected.json`, the [`compute_digests`] of its relations;
//! - `mirror`, where its mount `dex` was published;
//! - the recording of its chain.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nuthatch_devchain::workload::{TOKEN, Workload};
use nuthatch_devchain::{Chain, Log};

use crate::{Cluster, Db, Mock};

pub const NOTE: &str = "Note(string uri)";
pub const FINALITY: u64 = 10;
pub const SETTINGS: &str = "nuthatch.segment_rows = 300";

/// The nests name this port, so it is part of their identities. It lies below the ephemeral ports.
pub const SERVICE_PORT: u16 = 18547;

pub const DOCUMENT_CID: &str = "bafkreihlyinh2bbc5qfrulnkpezfgrdmvxhyddk55cocti2yxuw5yst4ce";
const DOCUMENT: &str = r#"[{"who":"0x00000000000000000000000000000000000000aa","score":7}]"#;

/// A receiver of webhooks, an IPFS gateway, and the service that the example `labels` calls.
pub struct Services {
    pub mock: Mock,
    posted_blocks: Arc<Mutex<Vec<String>>>,
    _port_lock: MutexGuard<'static, ()>,
}

impl Services {
    /// Tests that need a fixed port run one at a time.
    pub fn serve_on(port: u16) -> Self {
        static FIXED_PORTS: Mutex<()> = Mutex::new(());
        let _port_lock = FIXED_PORTS.lock().unwrap_or_else(PoisonError::into_inner);
        let posted_blocks = Arc::<Mutex<Vec<String>>>::default();
        let sink = posted_blocks.clone();
        let mock = Mock::serve_on(port, move |path, body| match path.split('/').nth(1) {
            Some("ipfs") => (200, DOCUMENT.to_owned()),
            Some("labels") => (200, path[path.len() - 4..].to_owned()),
            _ => {
                let body: serde_json::Value = serde_json::from_str(body).expect("a webhook posts JSON");
                let rows = body["rows"].as_array().into_iter().flatten();
                sink.lock().expect("no holder panics").extend(rows.map(|row| row["block_number"].to_string()));
                (200, String::new())
            }
        });
        Self { mock, posted_blocks, _port_lock }
    }

    /// The block number of each row that a webhook has posted.
    pub fn get_posted_blocks(&self) -> Vec<String> {
        self.posted_blocks.lock().expect("no holder panics").clone()
    }
}

/// The settings of a server that indexes a fixture's nests.
pub fn get_settings() -> String {
    format!("nuthatch.segment_rows = 300\nnuthatch.ipfs_gateways = 'http://127.0.0.1:{SERVICE_PORT}/ipfs/'")
}

/// Adds or updates the chain `dev`, with one endpoint for logs and for state.
pub fn add_chain(db: &mut Db, url: &str) {
    db.add_chain(&[url], FINALITY);
    db.run(&format!("SELECT nuthatch.add_chain('dev', state_rpc_urls => ARRAY['{url}'])"));
}

/// Mines blocks with transfers and swaps. Each tenth also has a new pair and a note.
pub fn mine_blocks(chain: &Chain, workload: &mut Workload, block_count: usize) {
    for index in 0..block_count {
        let mut logs: Vec<_> =
            workload.transfers(TOKEN, 8).into_iter().map(|log| Log { tx_index: None, ..log }).collect();
        if index % 10 == 0 {
            logs.extend([workload.create_pair(), Log::event(TOKEN, NOTE, &[&format!("ipfs://{DOCUMENT_CID}")])]);
        }
        logs.push(workload.swap());
        chain.mine(&logs);
    }
}

/// Waits until the mounts of the default tenant are at the head, with their documents, annotations and webhooks.
pub fn wait_until_idle(db: &mut Db) {
    db.rows("SELECT alias FROM nuthatch.status WHERE tenant = 'default'").iter().for_each(|alias| db.wait(alias));
    db.until(
        "SELECT count(*) FROM (
            SELECT FROM nuthatch.late_tables JOIN nuthatch.status USING (tenant, alias) WHERE done_block < head_block OR waiting_documents > 0
            UNION ALL SELECT FROM nuthatch.webhooks WHERE done_block IS DISTINCT FROM final_block
        ) AS pending",
        "0",
    );
}

/// The row count and the MD5 of the rows, for each table and view outside the extension and the system.
pub fn compute_digests(db: &mut Db) -> BTreeMap<String, (u64, Option<String>)> {
    db.run("SET timezone = 'UTC'; SET nuthatch.allow_stale = on");
    let relations = db.rows(
        "SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'f', 'v') AND nspname NOT IN ('pg_catalog', 'information_schema', 'nuthatch')",
    );
    let compute_digest = |relation: String| {
        let digest = db.run(&format!(
            "SELECT json_build_array(count(*), md5(string_agg(r::text, ',' ORDER BY r::text COLLATE \"C\"))) FROM {relation} r"
        ));
        (relation, serde_json::from_str(&digest).expect("it is a count and a hash"))
    };
    let digests = relations.into_iter().map(compute_digest).collect();
    db.run("RESET timezone; RESET nuthatch.allow_stale");
    digests
}

/// The path of the staged server's install script for `version`.
pub fn get_script_path(cluster: &Cluster, version: &str) -> String {
    let share_directory = cluster.connect("postgres").run("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'");
    format!("{share_directory}/extension/nuthatch--{version}.sql")
}
