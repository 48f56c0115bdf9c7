//! What a provider means when it says no. Status and code decide little, so the words come first.

use std::sync::LazyLock;
use std::time::Duration;

use regex::{Regex, RegexSet};
use serde_json::Value;

/// More than this is an HTML page or an attack, and its start says as much as its whole.
const MAX_TEXT_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Reverted,
    BatchTooLarge,
    QuotaExhausted,
    RateLimited,
    Pruned,
    Unsupported,
    NotYet,
    AddressRequired,
    TooManyAddresses,
    TooManyResults,
    RangeTooWide,
    Timeout,
    Unauthorized,
    Transient,
    /// No reply came, so nothing about the request is to blame.
    Unreachable,
    Unknown,
}

/// The first that matches wins.
const MEANINGS: [(Kind, &str); 15] = [
    (
        Kind::Reverted,
        r"revert|\bevm error|invalid ?(opcode|jump)|bad ?(instruction|jump)|stack ?(under|over)flow|stack limit reached|out ?of ?gas|gas uint64 overflow|return data out of bounds",
    ),
    (Kind::BatchTooLarge, "batch"),
    (Kind::RateLimited, r"per[ -]second|/sec|\brps\b|concurren"),
    (Kind::QuotaExhausted, "daily|monthly|usage limit|quota|out of credits|payment required"),
    (Kind::RateLimited, r"rate.?limit|rate exceeded|too many requests|throughput|throttl|slow down"),
    (Kind::Pruned, "prune|archive|missing trie node|historical state|base height|failed to get logs for block"),
    (Kind::Unsupported, "method.{0,60}(not|disabled|unavailable)|unsupported method|(safe|finalized) block not found"),
    (
        Kind::NotYet,
        "beyond.{0,20}(head|latest)|(header|block|hash).{0,80}not found|resource not found|not (currently )?canonical|unknown block|outofrange|invalid block range params|unfinalized|last accepted|null round|in the future",
    ),
    (Kind::AddressRequired, "specify an address|missing field .address|address(es)? (is |are )?required"),
    (Kind::TooManyAddresses, r"params\.0\.address|\d+ filters|(number of|too many|max\w*) address"),
    (
        Kind::TooManyResults,
        r"\d+ (results|logs)|too many (results|logs)|max\w* (results|logs)|logs matched|(response|payload).{0,20}(size|too big|too large)",
    ),
    (Kind::RangeTooWide, "range|too many blocks"),
    (Kind::Timeout, "time.?out|timed out|deadline"),
    (Kind::Unauthorized, "authenticat|unauthori[sz]ed|api.?key|forbidden"),
    (Kind::Transient, "internal|unavailable|no backend|bad gateway|try again"),
];

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub kind: Kind,
    pub text: String,
    /// The limit that the provider states, which may be false.
    pub limit: Option<u64>,
    /// How many blocks the range that it suggests has.
    pub suggested: Option<u64>,
    pub retry_after: Option<Duration>,
}

impl Refusal {
    pub fn new(kind: Kind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into(), limit: None, suggested: None, retry_after: None }
    }

    /// Reads a JSON-RPC `error`, or a body that is not JSON-RPC, given as a string.
    pub fn read(status: u16, error: &Value) -> Self {
        static SET: LazyLock<RegexSet> =
            LazyLock::new(|| RegexSet::new(MEANINGS.map(|(_, words)| words)).expect("the patterns are valid"));
        let mut text = error["message"].as_str().unwrap_or("").to_owned();
        collect_words(error, &mut text);
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        let words = text.to_lowercase();
        let kind = match (SET.matches(&words).iter().next(), error["code"].as_i64(), status) {
            (_, Some(3), _) if is_hex(&error["data"]) => Kind::Reverted,
            (Some(first), ..) => MEANINGS[first].0,
            (_, Some(429), _) | (.., 429) => Kind::RateLimited,
            (_, Some(4444), _) => Kind::Pruned,
            (_, Some(-32601), _) => Kind::Unsupported,
            (.., 402) => Kind::QuotaExhausted,
            (.., 401) | (_, None, 403) => Kind::Unauthorized,
            (.., 408 | 504) => Kind::Timeout,
            (.., 413) => Kind::TooManyResults,
            (.., 500..) => Kind::Transient,
            _ => Kind::Unknown,
        };
        if status != 200 {
            text = format!("HTTP {status}: {text}");
        }
        let counts_bytes = kind == Kind::TooManyResults && ["response", "payload"].iter().any(|w| words.contains(w));
        let backoff = error["data"]["rate"]["backoff_seconds"].as_f64();
        Self {
            kind,
            text,
            limit: stated_limit(&words).filter(|_| !counts_bytes),
            suggested: suggested_blocks(&words),
            retry_after: backoff.or(delay_seconds(&words, error)).and_then(|s| Duration::try_from_secs_f64(s).ok()),
        }
    }
}

/// Some gateways use the code of a revert for failures of their own, which carry no revert data.
fn is_hex(data: &Value) -> bool {
    data.as_str().is_some_and(|data| data.starts_with("0x"))
}

/// Appends every string but the message, since the reason may sit anywhere.
fn collect_words(value: &Value, text: &mut String) {
    match value {
        Value::String(words) if !text.contains(words.as_str()) && text.len() < MAX_TEXT_BYTES => {
            text.extend([if text.is_empty() { "" } else { ": " }, words]);
        }
        Value::Array(items) => items.iter().for_each(|item| collect_words(item, text)),
        Value::Object(members) => members.values().for_each(|member| collect_words(member, text)),
        _ => {}
    }
}

macro_rules! pattern {
    ($source:literal) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new($source).expect("the pattern is valid"));
        &*PATTERN
    }};
}

fn stated_limit(words: &str) -> Option<u64> {
    let found = pattern!(
        r"(?:up to (?:an? )?|limited to (?:0 - |an? )?|(?:more|greater) than |over |> |(?:max|limit)[a-z =:]{0,28})([0-9][0-9,]*)(k?)"
    )
    .captures(words)?;
    let number: u64 = found[1].replace(',', "").parse().ok()?;
    number.checked_mul(if found[2].is_empty() { 1 } else { 1000 }).filter(|&limit| limit > 0)
}

fn suggested_blocks(words: &str) -> Option<u64> {
    let found = pattern!(r"\[0x([0-9a-f]+), ?0x([0-9a-f]+)\]|with the range ([0-9]+)-([0-9]+)").captures(words)?;
    let (first, radix) = if found.get(1).is_some() { (1, 16) } else { (3, 10) };
    let [from, to] = [first, first + 1].map(|group| u64::from_str_radix(&found[group], radix).ok());
    to?.checked_sub(from?)?.checked_add(1)
}

fn delay_seconds(words: &str, error: &Value) -> Option<f64> {
    let spoken = format!("in {} {words}", error["data"]["try_again_in"].as_str().unwrap_or(""));
    let found = pattern!(r"(?:in|after) ([0-9.]+) ?(ms|milli|s|m)").captures(&spoken)?;
    let unit = match &found[2] {
        "s" => 1.0,
        "m" => 60.0,
        _ => 0.001,
    };
    Some(found[1].parse::<f64>().ok()? * unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recorded_refusals_are_understood() {
        let Some(path) = nuthatch_devchain::find_shared("data/rpc-errors.jsonl") else { return };
        let rows = std::fs::read_to_string(path).unwrap();
        for row in rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let (status, body) = (row["http_status"].as_u64().unwrap_or(200) as u16, row["body"].as_str().unwrap());
            let parsed = crate::wire::parse::<crate::wire::Answer>(status, body.as_bytes(), 1..2);
            let refusal = parsed.and_then(|mut one| one.remove(0)).unwrap_err();
            let class = match refusal.kind {
                Kind::Reverted => "execution_reverted",
                Kind::Pruned if row["class"] == "state_pruned" => "state_pruned",
                Kind::Pruned => "history_pruned",
                Kind::Unsupported => "method_unsupported",
                Kind::NotYet => "block_not_yet_known",
                other => &format!("{other:?}"),
            };
            let plain = |class: &str| class.to_lowercase().replace('_', "");
            assert_eq!(plain(class), plain(row["class"].as_str().unwrap()), "{body}");

            let hint = &row["hint"];
            if let Some(limit) = hint["max_range"].as_u64().or(hint["max_batch"].as_u64()) {
                assert_eq!(refusal.limit, Some(limit), "{body}");
            }
            let range = hint["suggested_range"].as_array();
            assert_eq!(refusal.suggested, range.map(|r| r[1].as_u64().unwrap() - r[0].as_u64().unwrap() + 1), "{body}");
            let micros = |seconds: f64| (seconds * 1e6).round();
            assert_eq!(
                refusal.retry_after.map(|d| micros(d.as_secs_f64())),
                hint["retry_after_s"].as_f64().map(micros),
                "{body}"
            );
        }
    }
}
