//! Runs handlers: untrusted WebAssembly components that turn a block's rows into rows of their own.
//!
//! Each block gets a new instance, and bytes that depend on that block's values alone, so a pure
//! handler's output cannot depend on how blocks were batched. The interface is `wit/handler.wit`.

mod check;
mod engine;
mod guest;
mod host;
mod ipc;
mod json;
mod limits;
mod output;
mod state;
mod web;

#[cfg(test)]
#[path = "../../../tests/src/components.rs"]
mod components;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use arrow_array::ArrayRef;
use nuthatch_model::{Field, Layout, Rows};

pub use check::check;
use guest::Guest;
use ipc::Input;
use output::Collector;
use state::State;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Each is `host`, for the scheme's own port, or `host:port`.
    pub http: Vec<String>,
    pub key_value: bool,
    /// Shown read-only as `/data`.
    pub folder: Option<PathBuf>,
}

impl Capabilities {
    fn is_pure(&self) -> bool {
        *self == Self::default()
    }
}

/// Rows in the order of their sources' blocks and logs.
#[derive(Debug)]
pub struct Output {
    /// For each row, an input and a row of that input.
    pub sources: Vec<(usize, usize)>,
    /// The declared fields' arrays, typed as in [`Layout::schema`].
    pub arrays: Vec<ArrayRef>,
}

#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    /// The handler returned an error, as it does when its service is down, or the machine is short of threads.
    pub may_pass: bool,
}

impl Failure {
    fn passing(cause: String) -> Self {
        Self { cause, may_pass: true }
    }
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self { cause, may_pass: false }
    }
}

/// Every method blocks while a thread of its own, which inherits the caller's signal mask, works.
pub struct Handler {
    guest: Guest,
    output: Layout,
}

impl Handler {
    /// Checks the component, and compiles it unless this process already has.
    pub fn new(component: &[u8], capabilities: Capabilities, output: &[Field]) -> Result<Self, Failure> {
        let guest = engine::on_thread(|| {
            check(component, &capabilities)?;
            Ok(Guest::new(&engine::compile(component)?, capabilities)?)
        })?;
        Ok(Self { guest, output: Layout { fields: output.to_vec(), columns: Vec::new() } })
    }

    /// Runs a pure handler over each input's rows in some range of whole blocks.
    pub fn run(&self, inputs: &[(&Layout, Option<&Rows>)]) -> Result<Output, String> {
        if !self.guest.capabilities.is_pure() {
            return Err("a handler with capabilities can only produce annotations".to_owned());
        }
        self.annotate(inputs, &mut BTreeMap::new()).map_err(|failure| failure.cause)
    }

    /// Runs any handler. `state` changes only if every block succeeds.
    pub fn annotate(
        &self,
        inputs: &[(&Layout, Option<&Rows>)],
        state: &mut BTreeMap<String, Vec<u8>>,
    ) -> Result<Output, Failure> {
        engine::on_thread(|| {
            let inputs: Result<Vec<_>, String> =
                inputs.iter().map(|&(layout, rows)| Input::new(layout, rows)).collect();
            let mut inputs = inputs?;
            let mut session = self.guest.session(State::new(state.clone()))?;
            let mut collector = Collector::new(&self.output);
            while let Some(block) = inputs.iter().filter_map(Input::next_block).min() {
                let streams: Vec<_> = inputs.iter_mut().map(|input| input.encode(block)).collect();
                let collected =
                    session.call(&streams).and_then(|streams| collector.add(&inputs, &streams).map_err(Failure::from));
                collected
                    .map_err(|failure| Failure { cause: format!("at block {block}, {}", failure.cause), ..failure })?;
            }
            let output = collector.finish(&inputs)?;
            *state = session.finish().into_entries();
            Ok(output)
        })
    }
}

/// The start of a text that a component chose, made fit for a message.
fn excerpt(text: &str) -> String {
    text.trim().chars().take(limits::EXCERPT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
