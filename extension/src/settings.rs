//! The `nuthatch.*` settings.

use std::ffi::{CStr, CString};
use std::time::Duration;

use nuthatch_segment::Cache;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_sys};

pub static SEGMENT_ROWS: GucSetting<i32> = GucSetting::<i32>::new(131_072);
pub static ALLOW_STALE: GucSetting<bool> = GucSetting::<bool>::new(false);
pub static PUSHDOWN: GucSetting<bool> = GucSetting::<bool>::new(true);
static CURSOR_MEMORY_MB: GucSetting<i32> = GucSetting::<i32>::new(2048);
static CACHE_SIZE_MB: GucSetting<i32> = GucSetting::<i32>::new(10_240);
static QUERY_MEMORY_KB: GucSetting<i32> = GucSetting::<i32>::new(256 << 10);
static STALL_LIMIT_MS: GucSetting<i32> = GucSetting::<i32>::new(15 * 60_000);
static RPC_TIMEOUT_MS: GucSetting<i32> = GucSetting::<i32>::new(30_000);
static STORE_TIMEOUT_MS: GucSetting<i32> = GucSetting::<i32>::new(30_000);

type Text = GucSetting<Option<CString>>;

static LIBRARY_VERSION: Text = Text::new(Some(crate::pg::extension::LIBRARY_VERSION));
pub static IPFS_GATEWAYS: Text = Text::new(None);
pub static SOURCIFY_URL: Text = Text::new(Some(nuthatch_lookup::SOURCIFY_URL));
pub static ETHERSCAN_URL: Text = Text::new(Some(nuthatch_lookup::ETHERSCAN_URL));
pub static ETHERSCAN_KEY: Text = Text::new(None);
pub static BLOCKSCOUT_URL: Text = Text::new(Some(nuthatch_lookup::BLOCKSCOUT_URL));

pub fn register() {
    use GucContext::{Internal, Sighup, Suset, Userset};
    let int = |name: &'static CStr, about: &'static CStr, setting, min, context, unit| {
        GucRegistry::define_int_guc(name, about, c"", setting, min, i32::MAX, context, unit);
    };
    let none = GucFlags::default;
    int(c"nuthatch.segment_rows", c"Rows after which a segment is cut.", &SEGMENT_ROWS, 1, Suset, none());
    int(c"nuthatch.cursor_memory", c"Memory for each chain's worker.", &CURSOR_MEMORY_MB, 1, Suset, GucFlags::UNIT_MB);
    int(c"nuthatch.cache_size", c"Disk for local copies of segments.", &CACHE_SIZE_MB, 0, Sighup, GucFlags::UNIT_MB);
    int(
        c"nuthatch.query_memory",
        c"Memory for a grouping in a scan.",
        &QUERY_MEMORY_KB,
        64,
        Userset,
        GucFlags::UNIT_KB,
    );
    int(c"nuthatch.stall_limit", c"Stall after which reads fail.", &STALL_LIMIT_MS, 0, Userset, GucFlags::UNIT_MS);
    int(c"nuthatch.rpc_timeout", c"Deadline of each JSON-RPC request.", &RPC_TIMEOUT_MS, 1, Suset, GucFlags::UNIT_MS);
    int(
        c"nuthatch.store_timeout",
        c"Deadline of each object store request.",
        &STORE_TIMEOUT_MS,
        1,
        Suset,
        GucFlags::UNIT_MS,
    );
    let switch = |name, about, setting| GucRegistry::define_bool_guc(name, about, c"", setting, Userset, none());
    switch(c"nuthatch.allow_stale", c"Lets a stopped mount be read.", &ALLOW_STALE);
    switch(c"nuthatch.pushdown", c"Lets scans filter, group and limit rows.", &PUSHDOWN);
    GucRegistry::define_string_guc(
        c"nuthatch.library_version",
        c"Version of the library that the server has loaded.",
        c"",
        &LIBRARY_VERSION,
        Internal,
        GucFlags::DISALLOW_IN_FILE,
    );
    // A URL may hold a key.
    let secret = |name, about, setting| {
        GucRegistry::define_string_guc(name, about, c"", setting, Suset, GucFlags::SUPERUSER_ONLY)
    };
    secret(c"nuthatch.ipfs_gateways", c"Where IPFS documents are fetched, separated by commas.", &IPFS_GATEWAYS);
    secret(c"nuthatch.sourcify_url", c"Where init asks Sourcify for ABIs.", &SOURCIFY_URL);
    secret(c"nuthatch.etherscan_url", c"Where init asks Etherscan for ABIs.", &ETHERSCAN_URL);
    secret(c"nuthatch.etherscan_key", c"The key for Etherscan.", &ETHERSCAN_KEY);
    secret(c"nuthatch.blockscout_url", c"Where init asks Blockscout for ABIs.", &BLOCKSCOUT_URL);
    // SAFETY: the prefix is a static string.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"nuthatch".as_ptr()) };
}

pub fn text(setting: &Text) -> String {
    setting.get().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn cursor_memory_bytes() -> u64 {
    (CURSOR_MEMORY_MB.get() as u64) << 20
}

/// The part of a cursor's memory that its entities share.
pub fn entity_memory_bytes() -> u64 {
    cursor_memory_bytes() / 2
}

pub fn query_memory_bytes() -> usize {
    (QUERY_MEMORY_KB.get() as usize) << 10
}

pub fn stall_limit() -> Duration {
    Duration::from_millis(STALL_LIMIT_MS.get() as u64)
}

pub fn rpc_timeout() -> Duration {
    Duration::from_millis(RPC_TIMEOUT_MS.get() as u64)
}

pub fn store_timeout() -> Duration {
    Duration::from_millis(STORE_TIMEOUT_MS.get() as u64)
}

/// Base backups, `pg_rewind` and `pg_checksums` pass over a name that begins with `pgsql_tmp`.
pub fn scratch_folder() -> std::path::PathBuf {
    crate::pg::data_directory().join("pgsql_tmp_nuthatch")
}

pub fn cache() -> Cache {
    Cache { folder: scratch_folder().join("segments"), capacity_bytes: (CACHE_SIZE_MB.get() as u64) << 20 }
}
