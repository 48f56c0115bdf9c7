//! `make bench`: ours and the rivals on the same work in one run, with the rows checked.
//!
//! Arguments are the names of scenarios to run, `seed=N`, `scale=X` for the sizes, and with a baseline `rounds=N`.

mod baseline;
mod entities;
mod envio;
mod heap;
mod indexing;
mod queries;
mod scaling;
mod sources;

use std::time::Instant;

pub use baseline::record_time;

pub struct Options {
    pub seed: u64,
    scale: f64,
}

impl Options {
    pub fn scaled(&self, count: usize) -> usize {
        (count as f64 * self.scale) as usize
    }
}

type Scenario = (&'static str, fn(&Options));

const SCENARIOS: &[Scenario] = &[
    ("dense", indexing::dense),
    ("factory", indexing::factory),
    ("sparse", indexing::sparse),
    ("tip", indexing::tip),
    ("shapes", indexing::shapes),
    ("memory", indexing::memory),
    ("queries", queries::compare),
    ("heap", heap::compare),
    ("growth", queries::growth),
    ("balances", entities::balances),
    ("holders", entities::holders),
    ("sources", sources::compare),
    ("scaling", scaling::scaling),
];

fn main() {
    let mut options = Options { seed: 1, scale: 1.0 };
    let (mut chosen, mut round_count) = (Vec::new(), 1);
    for argument in std::env::args().skip(1) {
        match argument.split_once('=') {
            Some(("seed", seed)) => options.seed = seed.parse().expect("the seed is a number"),
            Some(("scale", scale)) => options.scale = scale.parse().expect("the scale is a number"),
            Some(("rounds", rounds)) => round_count = rounds.parse().expect("rounds is a number"),
            _ => chosen.push(*SCENARIOS.iter().find(|scenario| scenario.0 == argument).expect("the scenario exists")),
        }
    }
    let scenarios = if chosen.is_empty() { SCENARIOS.to_vec() } else { chosen };
    if let Some(baseline_bindir) = std::env::var_os(baseline::BINDIR_VARIABLE) {
        let names: Vec<_> = scenarios.iter().map(|(name, _)| *name).collect();
        return baseline::compare(&names, &options, round_count, &baseline_bindir);
    }
    for (name, run) in scenarios {
        println!("\n## {name}");
        run(&options);
    }
}

pub fn row(label: &str, figures: impl std::fmt::Display) {
    println!("{label:<44} {figures}");
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub fn timed(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    1e3 * timed(work)
}
