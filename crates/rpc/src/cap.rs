//! The most of something that an endpoint accepts, learned from its refusals.
//!
//! A stated limit can be false and any limit can be lifted, so a cap keeps probing upwards: by
//! halves towards the last refusal, then ever more rarely beyond it.

use serde::{Deserialize, Serialize};

const MAX_PATIENCE: u32 = 4096;

/// How sure it is that a refusal was about this cap.
#[derive(Clone, Copy)]
pub(crate) enum Evidence {
    Stated(u64),
    Plain,
    Guess,
}

impl From<Option<u64>> for Evidence {
    fn from(limit: Option<u64>) -> Self {
        limit.map_or(Self::Plain, Self::Stated)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cap {
    limit: Option<u64>,
    refused: u64,
    /// How many requests at the limit pass between probes beyond `refused`.
    patience: u32,
    #[serde(skip)]
    streak: u32,
    #[serde(skip)]
    probe: u64,
}

impl Cap {
    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub fn allows(&self, size: u64) -> bool {
        self.limit.is_none_or(|limit| size <= limit.max(self.probe))
    }

    /// The size for the next request.
    pub fn next(&mut self) -> u64 {
        let Some(limit) = self.limit else { return u64::MAX };
        let is_far = self.refused > limit + 1 + limit / 8;
        if self.streak < if is_far { 1 } else { self.patience } {
            return limit;
        }
        self.streak = 0;
        self.probe = if is_far { limit.midpoint(self.refused) } else { limit.saturating_mul(2) };
        self.probe
    }

    pub fn passed(&mut self, size: u64) {
        match self.limit {
            Some(limit) if size > limit && size <= self.probe => {
                (self.limit, self.streak) = (Some(size), 1);
                if size >= self.refused {
                    (self.refused, self.patience) = (0, 1);
                }
            }
            Some(limit) if size == limit => self.streak += 1,
            _ => {}
        }
    }

    pub fn refused(&mut self, size: u64, evidence: Evidence) {
        let limit = self.limit.unwrap_or(u64::MAX);
        if size > limit {
            // Either a probe failed, or a request that was sent before the limit was known.
            if size <= self.probe {
                self.patience = (self.patience * 2).clamp(2, MAX_PATIENCE);
                self.refused = if self.refused > limit { self.refused.min(size) } else { size };
                self.probe = 0;
            }
            return;
        }
        let (limit, refused, patience) = match evidence {
            Evidence::Stated(stated) if stated < size => (stated, stated + 1, 64),
            Evidence::Guess => (size / 2, 0, 1),
            _ => (size / 2, size, 16),
        };
        *self = Self { limit: Some(limit.max(1)), refused, patience, streak: 0, probe: 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends requests to an endpoint whose true limit is `real`, and counts the refusals.
    fn drive(cap: &mut Cap, real: u64, evidence: Evidence) -> usize {
        let refused = |_: &u32| {
            let size = cap.next().min(100_000);
            assert!(cap.allows(size));
            if size > real {
                cap.refused(size, evidence)
            } else {
                cap.passed(size)
            }
            size > real
        };
        (0..1000).filter(refused).count()
    }

    #[test]
    fn a_limit_is_found_cheaply_whatever_is_stated() {
        for evidence in [Evidence::Stated(101), Evidence::Stated(10_000), Evidence::Plain, Evidence::Guess] {
            let mut cap = Cap::default();
            assert!(drive(&mut cap, 101, evidence) < 25);
            assert!((88..=101).contains(&cap.limit().unwrap()), "{cap:?}");
        }
    }

    #[test]
    fn a_lifted_limit_is_noticed() {
        let mut cap = Cap::default();
        cap.refused(1000, Evidence::Stated(10));
        drive(&mut cap, u64::MAX, Evidence::Plain);
        assert_eq!(cap.limit(), Some(100_000));
    }
}
