//! `make bench BASELINE=<commit>`: each scenario on this build and on that one in turn, and the ratio of
//! their times. Each run is a child process whose servers come from one of the two builds.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::process::Command;

use crate::{Options, median, row};

/// `scripts/with-baseline` sets it.
pub const BINDIR_VARIABLE: &str = "NUTHATCH_BASELINE_BINDIR";

/// The file to which a child process appends its times.
const TIMES_VARIABLE: &str = "NUTHATCH_BENCH_TIMES";

/// Each label's samples, which all have one unit.
type Times = BTreeMap<String, Vec<f64>>;

pub fn is_comparing() -> bool {
    std::env::var_os(TIMES_VARIABLE).is_some()
}

/// Notes a time of ours for the comparison, if there is one.
pub fn record_time(label: &str, time: f64) {
    if let Some(path) = std::env::var_os(TIMES_VARIABLE) {
        let file = std::fs::File::options().append(true).open(path);
        file.and_then(|mut file| writeln!(file, "{time} {label}")).expect("the parent has made the file");
    }
}

pub fn compare(scenarios: &[&str], options: &Options, round_count: usize, baseline_bindir: &OsStr) {
    let own_bindir = std::env::var_os("NUTHATCH_BINDIR").expect("make sets it");
    let builds = [("the baseline", baseline_bindir), ("this build", &own_bindir)];
    let mut ratios = Vec::new();
    for scenario in scenarios {
        let mut times = [Times::new(), Times::new()];
        // The order alternates, so that a drift of the machine's speed falls on both builds.
        for build in (0..round_count).flat_map(|round| [round % 2, 1 - round % 2]) {
            let (name, bindir) = builds[build];
            print!("\n# {name}");
            run_scenario(scenario, options, bindir, &mut times[build]);
        }
        println!("\n## {scenario}: this build's time over the baseline's");
        ratios.push(report_ratios(times));
    }
    println!("\n## geometric means of this build's time over the baseline's");
    scenarios.iter().zip(ratios).for_each(|(scenario, ratio)| row(scenario, format!("{ratio:.2}x")));
}

fn run_scenario(scenario: &str, options: &Options, bindir: &OsStr, times: &mut Times) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
    let mut child = Command::new(std::env::current_exe().expect("this program has a path"));
    child.args([scenario, &format!("seed={}", options.seed), &format!("scale={}", options.scale)]);
    child.env("NUTHATCH_BINDIR", bindir).env(TIMES_VARIABLE, file.path()).env_remove(BINDIR_VARIABLE);
    std::io::stdout().flush().expect("standard output is open");
    assert!(child.status().is_ok_and(|status| status.success()), "scenario {scenario} failed");
    for line in std::fs::read_to_string(file.path()).expect("it has been made").lines() {
        let (time, label) = line.split_once(' ').expect("a line has a time and a label");
        times.entry(label.to_owned()).or_default().push(time.parse().expect("a time is a number"));
    }
}

/// Prints the ratio of each label's medians, and returns their geometric mean.
fn report_ratios([mut baseline, own]: [Times; 2]) -> f64 {
    let report = |(label, samples): (String, Vec<f64>)| {
        let ratio = median(samples) / median(baseline.remove(&label).expect("both runs have the same labels"));
        row(&label, format!("{ratio:.2}x"));
        ratio.ln()
    };
    let logarithms: Vec<_> = own.into_iter().map(report).collect();
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}
