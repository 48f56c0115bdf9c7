//! Throwaway Postgres servers and nests, for the tests, the demo and the benchmarks.

mod cluster;
pub mod components;
mod db;
pub mod fixture;
mod kubo;
mod mock;
mod nest;
mod s3;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use db::Db;
pub use kubo::{Kubo, lying_gateway};
pub use mock::Mock;
pub use nest::NestFiles;
pub use s3::S3;

pub const CHAIN_ID: u64 = 31337;

/// Where `scripts/tools` has installed the programs that are run beside ours.
pub fn tools() -> PathBuf {
    std::env::var_os("NUTHATCH_TOOLS").expect("run this through make, which sets NUTHATCH_TOOLS").into()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
