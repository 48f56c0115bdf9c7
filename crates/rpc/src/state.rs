//! Single questions about a chain's state, such as an address's code or one of its slots.

use nuthatch_model::Block;
use serde_json::Value;

use crate::pool::Attempts;
use crate::refusal::{Kind, Refusal};
use crate::wire::{Answer, Call, quantity};
use crate::{Client, Result};

impl Client {
    /// Calls a method whose last parameter is a block, by default the latest, and whose result is
    /// hex. A quantity comes back as big-endian bytes. `None` means that the call reverted.
    pub async fn state(
        &self,
        method: &'static str,
        mut params: Vec<Value>,
        block: Option<Block>,
    ) -> Result<Option<Vec<u8>>> {
        params.push(block.map_or("latest".to_owned(), quantity).into());
        let call = Call { method, params: params.into() };
        let mut attempts = Attempts::new(&self.pool, block.unwrap_or(Block::MAX));
        loop {
            // It is boxed to keep the futures of callers, which nest deeply, small.
            let asked = Box::pin(attempts.next().await?.call(call.clone(), self.priority));
            match asked.await.and_then(hex_bytes) {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(refusal) if refusal.kind == Kind::Reverted && method == "eth_call" => return Ok(None),
                Err(refusal) => attempts.failed(&refusal),
            }
        }
    }
}

/// A null is refused, because some nodes send it for state that they lack.
fn hex_bytes(answer: Answer) -> std::result::Result<Vec<u8>, Refusal> {
    let digits = if let Answer::Text(text) = &answer { text.strip_prefix("0x") } else { None };
    let bytes = digits.and_then(|digits| const_hex::decode("0".repeat(digits.len() % 2) + digits).ok());
    bytes.ok_or_else(|| Refusal::new(Kind::Transient, "the reply is malformed: it is not hex"))
}
