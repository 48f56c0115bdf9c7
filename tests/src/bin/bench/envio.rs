//! Envio HyperIndex as a rival, where `scripts/tools` could install it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nuthatch_devchain::{Behaviour, Chain};
use nuthatch_tests::{Cluster, Db, tools};

const PATIENCE: Duration = Duration::from_secs(600);

/// The events a second from its first request for logs until `table` has all its rows.
pub fn run(chain: &Chain, workload: &str, table: &str, amount: &str, expected: (u64, u128)) -> Option<f64> {
    if crate::baseline::is_comparing() {
        crate::row("Envio", "skipped: two builds of Nuthatch are being compared");
        return None;
    }
    if !tools().join("envio/done").exists() {
        crate::row("Envio", "skipped: it is not installed");
        return None;
    }
    let free_port = || {
        std::net::TcpListener::bind("127.0.0.1:0")
            .and_then(|socket| socket.local_addr())
            .expect("a port is free")
            .port()
            .to_string()
    };
    let endpoint = chain.serve(Behaviour { chain_id: Some(1), ..crate::indexing::provider() });
    let port = &*free_port();
    let cluster = Cluster::start(&format!("listen_addresses = '127.0.0.1'\nport = {port}"));
    let mut db = Db::connect(&format!("{}:{port}", cluster.host()), "postgres").expect("the server has started");
    cluster.settle();
    let mut process = Command::new("node")
        .args(["--import", "./loopback.mjs", "node_modules/.bin/envio", "start"])
        .current_dir(tools().join("envio"))
        .envs([
            ("WORKLOAD", workload),
            ("RPC_URL", &endpoint.url),
            ("END_BLOCK", &(chain.head() - crate::indexing::TAIL).to_string()),
        ])
        .envs([
            ("ENVIO_PG_HOST", "127.0.0.1"),
            ("ENVIO_PG_PORT", port),
            ("ENVIO_PG_USER", "postgres"),
            ("ENVIO_PG_PASSWORD", "unused"),
        ])
        .envs([
            ("ENVIO_PG_DATABASE", "postgres"),
            ("ENVIO_PG_SCHEMA", "peer"),
            ("ENVIO_HASURA", "false"),
            ("ENVIO_TUI", "false"),
        ])
        .env("ENVIO_INDEXER_PORT", free_port())
        .stdout(Stdio::null())
        .spawn()
        .expect("node starts");
    let (began, done) = (
        Instant::now(),
        format!("SELECT progress_block >= {} FROM peer.envio_chains", chain.head() - crate::indexing::TAIL),
    );
    while db.try_rows(&done).unwrap_or_default() != ["t"]
        && began.elapsed() < PATIENCE
        && process.try_wait().is_ok_and(|status| status.is_none())
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    let seconds = endpoint.traffic().first_logs_at.map_or(f64::NAN, |first| first.elapsed().as_secs_f64());
    let _ = process.kill().and_then(|()| process.wait());
    assert_eq!(
        db.run(&format!("SELECT count(*), sum({amount}) FROM peer.\"{table}\"")),
        format!("{}|{}", expected.0, expected.1)
    );
    let rate = expected.0 as f64 / seconds;
    let bytes = db.number(&format!("SELECT pg_total_relation_size('peer.\"{table}\"')")) / expected.0 as f64;
    crate::row("Envio", format!("{rate:>9.0} events/s {seconds:>6.2} s {bytes:>5.1} bytes/event"));
    Some(rate)
}
