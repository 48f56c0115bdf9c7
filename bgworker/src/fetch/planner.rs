//! How many blocks to ask for next, from how many logs the last answers held.

use std::ops::RangeInclusive;

use nuthatch_model::Block;
use nuthatch_rpc::Fetched;

const FIRST_SPAN: f64 = 64.0;
const MAX_GROWTH: f64 = 32.0;
const REPLY_BYTES: f64 = (6 << 20) as f64;

pub(super) struct Planner {
    span: f64,
    /// Whether the span has stopped changing much, so that several windows may be asked for at once.
    is_steady: bool,
    /// A range that is known to hold too many logs, somewhere.
    crowded: Option<RangeInclusive<Block>>,
    refusals_in_a_row: u32,
    /// The most logs to aim for, where a provider refuses results without saying how many it allows.
    ceiling: f64,
    /// The length of the last window that was refused for its results, until the next answer.
    refused_span: Option<f64>,
    pub reply_bytes: u64,
}

impl Default for Planner {
    fn default() -> Self {
        Self {
            span: FIRST_SPAN,
            is_steady: false,
            crowded: None,
            refusals_in_a_row: 0,
            ceiling: f64::MAX,
            refused_span: None,
            reply_bytes: 0,
        }
    }
}

impl Planner {
    pub fn is_steady(&self) -> bool {
        self.is_steady
    }

    pub fn span(&self, from: Block) -> u64 {
        // Halving what is left of a crowded range finds where its logs begin.
        let crowded = self.crowded.as_ref().filter(|crowded| crowded.contains(&from));
        let half = crowded.map_or(f64::MAX, |crowded| (crowded.end() - from + 1) as f64 / 2.0);
        self.span.min(half).max(1.0) as u64
    }

    /// `aim` is how many logs the endpoint should be asked for, and `limit` how many blocks it allows.
    pub fn answered(&mut self, blocks: &RangeInclusive<Block>, fetched: &Fetched, aim: u64, limit: u64) {
        let (asked, logs) = (length(blocks), fetched.logs.len() as f64);
        // A contract's history starts somewhere. The blocks before that say nothing of what follows.
        let first = fetched.logs.first().filter(|_| logs >= 32.0).map_or(*blocks.start(), |log| log.block);
        let logs_per_block = logs / ((blocks.end() - first + 1) as f64).max(asked / 64.0);
        // This answer shows about how many logs the refused window had, and so what is too many.
        let too_many = self.refused_span.take().filter(|_| logs >= 32.0).map(|span| span * logs_per_block);
        self.ceiling =
            too_many.filter(|&count| count < aim as f64).map_or(self.ceiling * 1.05, |count| count * 0.6).max(logs);
        let aim = (aim as f64).min(self.ceiling).min(REPLY_BYTES * logs.max(16.0) / fetched.bytes.max(1) as f64);
        let ideal = if logs == 0.0 { f64::MAX } else { aim / logs_per_block };
        let span = ideal.min(self.span.max(asked * MAX_GROWTH)).min(1e12);

        if logs >= 32.0 || self.crowded.as_ref().is_some_and(|crowded| blocks.end() >= crowded.end()) {
            self.crowded = None;
        }
        let is_measured =
            logs >= aim * 0.75 || (self.is_steady && logs >= aim / 8.0) || asked >= limit as f64 / 2.0 || span < 8.0;
        self.is_steady = is_measured && (self.crowded.is_none() || span > limit as f64);
        (self.span, self.refusals_in_a_row) = (span, 0);
        let expected = fetched.bytes as f64 * (span.min(limit as f64) / asked).clamp(1.0, 8.0);
        self.reply_bytes = (expected as u64).max(self.reply_bytes / 2);
    }

    pub fn refused(&mut self, blocks: &RangeInclusive<Block>, suggested: Option<u64>, is_crowded: bool) {
        let asked = length(blocks);
        self.refusals_in_a_row += 1;
        let divisor = if is_crowded && self.refusals_in_a_row > 2 { 4.0 } else { 2.0 };
        let span = suggested.map_or(asked / divisor, |suggested| (suggested as f64).min(asked - 1.0));
        (self.span, self.is_steady) = (self.span.min(span), false);
        if is_crowded {
            self.refused_span = Some(asked);
            let is_earlier = self.crowded.as_ref().is_none_or(|crowded| blocks.start() <= crowded.end());
            self.crowded = if is_earlier && suggested.is_none() { Some(blocks.clone()) } else { None };
        }
    }
}

fn length(blocks: &RangeInclusive<Block>) -> f64 {
    (blocks.end() - blocks.start() + 1) as f64
}
