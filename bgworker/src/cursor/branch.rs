//! The blocks by which the cursor knows its branch: all recent ones, and ever fewer older ones.

use alloy_primitives::B256;
use nuthatch_model::{Block, Checkpoint};

const MAX_CHECKPOINTS: usize = 48;
const CHECKPOINT_BYTES: usize = 40;

/// Checkpoints in ascending order, each an ancestor of the next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Branch(Vec<Checkpoint>);

impl Branch {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let read = |bytes: &[u8; CHECKPOINT_BYTES]| {
            let (number, hash) = bytes.split_first_chunk().expect("a checkpoint begins with its number");
            Checkpoint { number: Block::from_be_bytes(*number), hash: B256::from_slice(hash) }
        };
        Self(bytes.as_chunks().0.iter().map(read).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|block| block.number.to_be_bytes().into_iter().chain(block.hash)).collect()
    }

    pub fn top(&self) -> Option<Checkpoint> {
        self.0.last().copied()
    }

    pub fn up_to(&self, block: Block) -> &[Checkpoint] {
        &self.0[..self.0.partition_point(|checkpoint| checkpoint.number <= block)]
    }

    pub fn truncate(&mut self, keep: Block) {
        self.0.truncate(self.up_to(keep).len());
    }

    /// Adds blocks of this branch. The highest at or below `confirmed` is never thinned out: it is
    /// what shows that a reorg has stopped short of the final blocks.
    pub(super) fn extend(&mut self, blocks: impl IntoIterator<Item = Checkpoint>, confirmed: Block) {
        self.0.extend(blocks);
        self.0.sort_by_key(|block| block.number);
        self.0.dedup_by_key(|block| block.number);
        while let Some(top) = self.top().filter(|_| self.0.len() > MAX_CHECKPOINTS) {
            let anchor = self.up_to(confirmed).len().checked_sub(1);
            let gap_for_its_age = |i: usize| {
                (self.0[i + 1].number - self.0[i - 1].number) as f64 / (top.number - self.0[i].number) as f64
            };
            let spare = (1..self.0.len() - 1).filter(|&i| Some(i) != anchor);
            let spare = spare.min_by(|&a, &b| gap_for_its_age(a).total_cmp(&gap_for_its_age(b)));
            self.0.remove(spare.expect("there are more than three checkpoints"));
        }
    }
}
