//! Calls a component, on a new instance each time.
//!
//! A pure one has nothing to wait for and is called directly. An effectful one runs on a fiber,
//! which costs more but can be abandoned in the middle of any wait.

use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use wasmtime::component::{Component, InstancePre};
use wasmtime::{Store, Trap, UpdateDeadline, format_err};

use crate::host::{self, Effects, Host};
use crate::limits::{EFFECTFUL_TIME, FUEL, HANDLES, PURE_TIME, RETURNED_BYTES};
use crate::state::State;
use crate::web::Web;
use crate::{Capabilities, Failure, excerpt};

pub const EXPORT: &str = "handle";

type Params<'a> = (&'a [Vec<u8>],);
type Returned = (Result<Vec<Vec<u8>>, String>,);

pub struct Guest {
    linked: InstancePre<Host>,
    pub capabilities: Capabilities,
}

impl Guest {
    pub fn new(component: &Component, capabilities: Capabilities) -> Result<Self, String> {
        let linked = host::linker(component.engine(), &capabilities).and_then(|l| l.instantiate_pre(component));
        let linked =
            linked.map_err(|cause| format!("could not link the component: {}", excerpt(&format!("{cause:#}"))))?;
        Ok(Self { linked, capabilities })
    }

    pub fn session(&self, state: State) -> Result<Session<'_>, Failure> {
        // Outside a runtime, WASI would start a global one with a thread for each core.
        let mut runtime = Builder::new_current_thread();
        if !self.capabilities.is_pure() {
            runtime.enable_all().max_blocking_threads(2);
        }
        let runtime =
            runtime.build().map_err(|cause| Failure::passing(format!("could not start a runtime: {cause}")))?;
        let effects = Effects { state, web: Web::new(&self.capabilities.http) };
        Ok(Session { guest: self, runtime: Some(runtime), effects })
    }

    fn store(&self, host: Host, time: Duration) -> wasmtime::Result<Store<Host>> {
        let mut store = Store::new(self.linked.engine(), host);
        store.limiter(|host| &mut host.memory);
        store.set_fuel(FUEL)?;
        store.set_hostcall_fuel(RETURNED_BYTES);
        // Room is left for handles to resources that the component defines itself.
        store.set_max_component_handles(100 * HANDLES);
        let deadline = Instant::now() + time;
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |_| {
            if Instant::now() < deadline { Ok(UpdateDeadline::Continue(1)) } else { Err(late(time)) }
        });
        Ok(store)
    }

    fn call(&self, store: &mut Store<Host>, inputs: &[Vec<u8>]) -> wasmtime::Result<Returned> {
        let instance = self.linked.instantiate(&mut *store)?;
        let handle = instance.get_typed_func::<Params<'_>, Returned>(&mut *store, EXPORT)?;
        handle.call(store, (inputs,))
    }

    async fn call_async(&self, store: &mut Store<Host>, inputs: &[Vec<u8>]) -> wasmtime::Result<Returned> {
        let instance = self.linked.instantiate_async(&mut *store).await?;
        let handle = instance.get_typed_func::<Params<'_>, Returned>(&mut *store, EXPORT)?;
        handle.call_async(store, (inputs,)).await
    }
}

/// What outlives an instance: the key-value state and open connections.
pub struct Session<'a> {
    guest: &'a Guest,
    runtime: Option<Runtime>,
    effects: Effects,
}

impl Session<'_> {
    pub fn call(&mut self, inputs: &[Vec<u8>]) -> Result<Vec<Vec<u8>>, Failure> {
        let guest = self.guest;
        let runtime = self.runtime.as_ref().expect("the runtime is there until the session is dropped");
        let _context = runtime.enter();
        let pure = guest.capabilities.is_pure();
        let time = if pure { PURE_TIME } else { EFFECTFUL_TIME };
        let host = Host::new(&guest.capabilities, std::mem::take(&mut self.effects))?;
        let mut store = guest.store(host, time).map_err(|cause| explain(&cause))?;
        let returned = if pure {
            guest.call(&mut store, inputs)
        } else {
            let call = tokio::time::timeout(time, guest.call_async(&mut store, inputs));
            runtime.block_on(call).unwrap_or_else(|_| Err(late(time)))
        };
        let host = store.into_data();
        let mut failure = match returned {
            Ok((Ok(outputs),)) => {
                self.effects = host.effects;
                return Ok(outputs);
            }
            Ok((Err(message),)) => Failure::passing(format!("the handler returned an error: {}", excerpt(&message))),
            Err(cause) => Failure::from(explain(&cause)),
        };
        let words = host.last_words();
        if !words.is_empty() {
            failure.cause = format!("{}; its standard error ends: {words}", failure.cause);
        }
        Err(failure)
    }

    pub fn finish(mut self) -> State {
        std::mem::take(&mut self.effects.state)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // Dropping a runtime waits for its threads, and a name look-up can hang for long.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(Duration::from_millis(500));
        }
    }
}

fn late(time: Duration) -> wasmtime::Error {
    format_err!("it took more than {} seconds", time.as_secs())
}

fn explain(cause: &wasmtime::Error) -> String {
    match cause.downcast_ref::<Trap>() {
        Some(Trap::OutOfFuel) => format!("the handler ran out of fuel after {FUEL} instructions"),
        Some(trap) => format!("the handler trapped: {}", trap.to_string().trim_start_matches("wasm trap: ")),
        None => format!("the handler was stopped: {}", excerpt(&cause.root_cause().to_string())),
    }
}
