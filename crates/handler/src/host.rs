//! All that a guest can reach. Without a capability, that is the same on every call and machine.

use std::time::Duration;

use wasmtime::component::{HasSelf, Linker, Resource, ResourceTable};
use wasmtime::{Engine, ResourceLimiter, Result, StoreContextMut, ensure, format_err};
use wasmtime_wasi::p2::DynPollable;
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::{Deterministic, FsPerms, HostWallClock, WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::limits::{EXCERPT_CHARS, HANDLES, MB, MEMORIES, MEMORY_BYTES, RANDOM_BYTES, STDERR_BYTES};
use crate::state::State;
use crate::web::Web;
use crate::{Capabilities, excerpt};

const NO_TIMERS: &str = "it tried to sleep or set a timer, but a handler's clocks stand still";

#[derive(Default)]
pub struct Effects {
    pub state: State,
    pub web: Web,
}

pub struct Host {
    wasi: WasiCtx,
    http: WasiHttpCtx,
    table: ResourceTable,
    stderr: MemoryOutputPipe,
    pub memory: Memory,
    pub effects: Effects,
}

pub fn linker(engine: &Engine, capabilities: &Capabilities) -> Result<Linker<Host>> {
    let mut linker = Linker::<Host>::new(engine);
    if capabilities.is_pure() {
        wasmtime_wasi::p2::add_to_linker_sync(&mut linker)?;
    } else {
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    }
    // The stock timers run on real time, whichever clock they are given.
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<Host, HasSelf<Host>>(&mut linker, |host| host)?;
    if !capabilities.http.is_empty() {
        wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    }
    if capabilities.key_value {
        let mut state = linker.instance("nuthatch:handler/key-value@0.1.0")?;
        state.func_wrap("get", |store: StoreContextMut<'_, Host>, (key,): (String,)| {
            Ok((store.data().effects.state.get(&key),))
        })?;
        state.func_wrap("set", |mut store: StoreContextMut<'_, Host>, (key, value): (String, Vec<u8>)| {
            Ok((store.data_mut().effects.state.set(key, value),))
        })?;
        state.func_wrap("delete", |mut store: StoreContextMut<'_, Host>, (key,): (String,)| {
            store.data_mut().effects.state.delete(&key);
            Ok(())
        })?;
    }
    Ok(linker)
}

impl Host {
    pub fn new(capabilities: &Capabilities, effects: Effects) -> Result<Self, String> {
        // A cycle of prime length yields every value, so that rejection sampling ends.
        let random = || Deterministic::new((0..251_u8).map(|i| i.wrapping_mul(167)).collect());
        let stderr = MemoryOutputPipe::new(STDERR_BYTES);
        let mut wasi = WasiCtx::builder();
        wasi.stderr(stderr.clone()).wall_clock(Stopped);
        wasi.secure_random(random()).insecure_random(random()).insecure_random_seed(0).max_random_size(RANDOM_BYTES);
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        if !capabilities.http.is_empty() {
            wasi.env("NUTHATCH_HTTP", capabilities.http.join(","));
        }
        if let Some(folder) = &capabilities.folder {
            let opened = wasi.preopened_dir(folder, "/data", FsPerms::ReadOnly);
            opened.map_err(|cause| format!("could not open the handler's folder: {cause}"))?;
        }
        let mut table = ResourceTable::new();
        table.set_max_capacity(HANDLES);
        Ok(Self { wasi: wasi.build(), http: WasiHttpCtx::new(), table, stderr, memory: Memory::default(), effects })
    }

    /// The end of the guest's standard error, where a panic or an exception is described.
    pub fn last_words(&self) -> String {
        let written = self.stderr.contents();
        excerpt(&String::from_utf8_lossy(&written[written.len().saturating_sub(EXCERPT_CHARS)..]))
    }
}

impl WasiView for Host {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for Host {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.http, table: &mut self.table, hooks: &mut self.effects.web }
    }
}

impl monotonic_clock::Host for Host {
    fn now(&mut self) -> Result<u64> {
        Ok(0)
    }

    fn resolution(&mut self) -> Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, _: u64) -> Result<Resource<DynPollable>> {
        Err(format_err!("{NO_TIMERS}"))
    }

    fn subscribe_duration(&mut self, _: u64) -> Result<Resource<DynPollable>> {
        Err(format_err!("{NO_TIMERS}"))
    }
}

struct Stopped;

impl HostWallClock for Stopped {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

/// Counts the bytes in memories and tables. A failure to grow stops the guest, which could
/// otherwise tell that the machine is short of memory and return other rows.
#[derive(Default)]
pub struct Memory(usize);

impl Memory {
    fn grow(&mut self, bytes: usize) -> Result<bool> {
        self.0 = self.0.saturating_add(bytes);
        ensure!(self.0 <= MEMORY_BYTES, "it asked for more than {} MB of memory", MEMORY_BYTES / MB);
        Ok(true)
    }
}

impl ResourceLimiter for Memory {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.grow(desired.saturating_sub(current))
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.grow(desired.saturating_sub(current).saturating_mul(8))
    }

    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        Err(error)
    }

    fn table_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        Err(error)
    }

    fn memories(&self) -> usize {
        MEMORIES
    }
}
