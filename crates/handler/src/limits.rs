//! What a handler may use. `docs/handlers.md` lists the same figures.

use std::time::Duration;

pub const MB: usize = 1 << 20;

pub const COMPONENT_BYTES: usize = 64 * MB;
/// The compiler's memory grows much faster than a function's length.
pub const FUNCTION_BYTES: usize = MB;
/// The compiler expands nested components, so each level could double its work.
pub const NESTED_INSTANCES: usize = 16;

/// For each block. A unit is about one instruction.
pub const FUEL: u64 = 2_000_000_000;
/// For each block, because fuel counts neither the host's work nor waiting.
pub const PURE_TIME: Duration = Duration::from_secs(20);
pub const EFFECTFUL_TIME: Duration = Duration::from_secs(120);

/// All of an instance's memories and tables together.
pub const MEMORY_BYTES: usize = 256 * MB;
pub const MEMORIES: usize = 8;
pub const STACK_BYTES: usize = MB;
/// Open files, streams, requests and the like.
pub const HANDLES: usize = 128;
pub const STDERR_BYTES: usize = MB;
pub const RANDOM_BYTES: u64 = 1 << 16;
pub const EXCERPT_CHARS: usize = 500;

/// What a component returns for a block, or passes to the host in one call.
pub const RETURNED_BYTES: usize = 32 * MB;
/// The values of all the blocks of one run.
pub const OUTPUT_BYTES: usize = 256 * MB;
pub const JSON_DEPTH: usize = 128;
/// Bounds both a JSON number's length and its exponent, well within what `numeric` holds.
pub const JSON_DIGITS: usize = 1000;

pub const STATE_BYTES: usize = 16 * MB;
pub const REQUEST_BYTES: usize = MB;
pub const RESPONSE_BYTES: usize = 16 * MB;
pub const REQUEST_TIME: Duration = Duration::from_secs(15);
