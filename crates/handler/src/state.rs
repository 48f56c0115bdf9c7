//! An effectful handler's key-value state, kept under a size limit.

use std::collections::BTreeMap;

use crate::limits::{MB, STATE_BYTES};

#[derive(Default)]
pub struct State {
    entries: BTreeMap<String, Vec<u8>>,
    bytes: usize,
}

impl State {
    pub fn new(entries: BTreeMap<String, Vec<u8>>) -> Self {
        Self { bytes: entries.iter().map(|(key, value)| weight(key, value)).sum(), entries }
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.entries.get(key).cloned()
    }

    pub fn set(&mut self, key: String, value: Vec<u8>) -> Result<(), String> {
        // The keys may be stored as Postgres text.
        if key.contains('\0') {
            return Err("a key cannot contain NUL".to_owned());
        }
        let bytes = self.bytes + weight(&key, &value) - self.entries.get(&key).map_or(0, |old| weight(&key, old));
        if bytes > STATE_BYTES {
            return Err(format!("the key-value state is limited to {} MB", STATE_BYTES / MB));
        }
        self.bytes = bytes;
        self.entries.insert(key, value);
        Ok(())
    }

    pub fn delete(&mut self, key: &str) {
        self.bytes -= self.entries.remove(key).map_or(0, |old| weight(key, &old));
    }

    pub fn into_entries(self) -> BTreeMap<String, Vec<u8>> {
        self.entries
    }
}

/// An entry takes room even when it is nearly empty.
fn weight(key: &str, value: &[u8]) -> usize {
    64 + key.len() + value.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaced_and_deleted_values_free_their_room() {
        let large = || vec![0; STATE_BYTES / 2];
        let mut state = State::new([("a".to_owned(), large())].into());
        assert!(state.set("b".to_owned(), large()).is_err());
        assert_eq!(state.get("b"), None);
        state.set("a".to_owned(), large()).unwrap();
        state.delete("a");
        state.set("b".to_owned(), large()).unwrap();
    }
}
