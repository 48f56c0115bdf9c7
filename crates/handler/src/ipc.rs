//! Arrow IPC streams of flat columns, to and from a guest.
//!
//! Only the message metadata goes through `arrow-ipc`. Its writer copies bits of neighbouring rows
//! out of a slice, and its reader allocates whatever a length field says.

mod read;
mod write;

pub use read::{Column, Slot, Stream};
pub use write::Input;

/// The column that ties an output row to an input row.
pub const ROW: &str = "_row";

/// Precedes each message's length. A length of 0 ends the stream.
const MARKER: [u8; 4] = [0xff; 4];
