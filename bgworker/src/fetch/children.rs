//! The children of one template, in the order they were discovered.

use alloy_primitives::Address;
use arrow_array::cast::AsArray;
use indexmap::IndexMap;
use nuthatch_model::{Block, Layout, Rows};

/// What one child costs in memory, with the room that a growing map keeps spare.
pub const CHILD_BYTES: u64 = 100;

#[derive(Clone, Default)]
pub struct Children(IndexMap<Address, Block, foldhash::fast::RandomState>);

impl Children {
    /// Adds stored rows of a children feed, which must come in order.
    pub fn extend(&mut self, layout: &Layout, rows: &Rows) {
        let field = layout.field("address").expect("children have addresses");
        let addresses = rows.batch().column(field.array).as_fixed_size_binary().iter().flatten();
        self.0.extend(addresses.map(Address::from_slice).zip(rows.blocks().iter().copied()));
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    /// Whether `address` is a child in `block`, which it is for the whole block that announces it.
    pub(super) fn has(&self, address: Address, block: Block) -> bool {
        self.0.get(&address).is_some_and(|&discovered| discovered <= block)
    }

    pub(super) fn insert(&mut self, address: Address, block: Block) {
        let discovered = self.0.entry(address).or_insert(block);
        *discovered = block.min(*discovered);
    }

    /// The children in `block`, apart from the first `skip` to have been discovered.
    pub(super) fn after(&self, skip: usize, block: Block) -> impl Iterator<Item = Address> {
        let rest = self.0.get_range(skip.min(self.count())..).into_iter().flatten();
        rest.filter(move |(_, discovered)| **discovered <= block).map(|(address, _)| *address)
    }

    pub(super) fn roll_back(&mut self, keep: Block) {
        let kept = self.0.values().rposition(|&discovered| discovered <= keep).map_or(0, |last| last + 1);
        self.0.truncate(kept);
    }
}
