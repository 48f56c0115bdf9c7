//! Wasmtime, set up to live inside a Postgres process: no signal handlers and no threads that stay.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use sha2::{Digest, Sha256};
use wasmtime::component::Component;
use wasmtime::{Config, Engine};

use crate::limits::{MB, STACK_BYTES};
use crate::{Failure, excerpt};

/// Leaves room for the host's frames above the deepest guest, and for the compiler.
const NATIVE_STACK_BYTES: usize = 8 * MB;
/// How often a running guest looks at its deadline.
const TICK: Duration = Duration::from_millis(100);
const CACHED_COMPONENTS: usize = 64;

type Compiled = Arc<OnceLock<Result<Component, String>>>;

fn engine() -> Result<&'static Engine, String> {
    static ENGINE: LazyLock<Result<Engine, String>> = LazyLock::new(|| {
        let mut config = Config::new();
        config.signals_based_traps(false).cranelift_nan_canonicalization(true);
        config.consume_fuel(true).epoch_interruption(true).wasm_backtrace_max_frames(None);
        config.max_wasm_stack(STACK_BYTES).async_stack_size(NATIVE_STACK_BYTES);
        // Without signals every access is checked anyway. With these settings too, memories come
        // from the allocator, so a new instance costs a memset instead of system calls and faults.
        config.memory_guard_size(0).memory_reservation(0).memory_init_cow(false);
        config.memory_reservation_for_growth(MB as u64);
        Engine::new(&config).map_err(|cause| format!("could not start Wasmtime: {cause:#}"))
    });
    ENGINE.as_ref().map_err(String::clone)
}

pub fn compile(bytes: &[u8]) -> Result<Component, String> {
    static CACHE: Mutex<BTreeMap<[u8; 32], Compiled>> = Mutex::new(BTreeMap::new());
    let engine = engine()?;
    let hash: [u8; 32] = Sha256::digest(bytes).into();
    let compiled = {
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.len() >= CACHED_COMPONENTS && !cache.contains_key(&hash) {
            cache.pop_first();
        }
        Arc::clone(cache.entry(hash).or_default())
    };
    let failed =
        |cause: wasmtime::Error| format!("could not compile the component: {}", excerpt(&format!("{cause:#}")));
    compiled.get_or_init(|| Component::from_binary(engine, bytes).map_err(failed)).clone()
}

/// Runs `work` on a thread with a known stack, while the calling thread keeps time for its guests.
pub fn on_thread<T: Send>(work: impl FnOnce() -> Result<T, Failure> + Send) -> Result<T, Failure> {
    let engine = engine()?;
    thread::scope(|scope| {
        let (alive, ended) = mpsc::channel::<()>();
        let builder = thread::Builder::new().name("nuthatch-wasm".to_owned()).stack_size(NATIVE_STACK_BYTES);
        let worker = builder.spawn_scoped(scope, move || {
            let _alive = alive;
            work()
        });
        let worker = worker.map_err(|cause| Failure::passing(format!("could not start a thread: {cause}")))?;
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            engine.increment_epoch();
        }
        worker.join().unwrap_or_else(|_| Err("internal error: the handler's thread panicked".to_owned().into()))
    })
}
