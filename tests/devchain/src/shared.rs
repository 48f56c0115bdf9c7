//! The data sets that lie beside the checkout. They are not part of the project.

use std::io::Write;
use std::path::{Path, PathBuf};

/// The location of `path` under `../shared`. If it is absent, this reports the calling test as skipped.
pub fn find_shared(path: &str) -> Option<PathBuf> {
    let found = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path).canonicalize().ok();
    if found.is_none() {
        report_skipped(&format!("../shared/{path} is absent"));
    }
    found
}

/// The test harness hides what a passing test prints with `eprintln!`, but not what it writes to the handle.
pub fn report_skipped(reason: &str) {
    let line = format!("test {} ... SKIPPED: {reason}\n", std::thread::current().name().unwrap_or("?"));
    std::io::stderr().write_all(line.as_bytes()).expect("standard error is open");
}
