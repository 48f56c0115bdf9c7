//! Decides whether Postgres would take a text as `jsonb`, without building its tree.

use serde_json::Deserializer;
use serde_json::value::RawValue;

use crate::limits::{JSON_DEPTH, JSON_DIGITS};

pub fn check(text: &str) -> Result<(), String> {
    serde_json::from_str::<&RawValue>(text).map_err(|cause| format!("is not JSON: {cause}"))?;
    // The syntax is sound, so a token's first byte tells its kind, and only strings are not ASCII.
    let (mut rest, mut depth) = (text, 0);
    while let Some(first) = rest.bytes().next() {
        depth = depth + usize::from(matches!(first, b'[' | b'{')) - usize::from(matches!(first, b']' | b'}'));
        if depth > JSON_DEPTH {
            return Err(format!("is JSON nested more than {JSON_DEPTH} deep"));
        }
        let length = match first {
            b'"' => string_length(rest)?,
            b'0'..=b'9' => number_length(rest)?,
            _ => 1,
        };
        rest = &rest[length..];
    }
    Ok(())
}

fn string_length(text: &str) -> Result<usize, String> {
    let mut strings = Deserializer::from_str(text).into_iter::<String>();
    match strings.next() {
        Some(Ok(string)) if !string.contains('\0') => Ok(strings.byte_offset()),
        _ => Err("is JSON with \\u0000 or half a surrogate pair, which jsonb refuses".to_owned()),
    }
}

fn number_length(text: &str) -> Result<usize, String> {
    let length = text.find(|c: char| !matches!(c, '0'..='9' | '.' | 'e' | 'E' | '+' | '-')).unwrap_or(text.len());
    let exponent = text[..length].split_once(['e', 'E']).map_or("0", |(_, exponent)| exponent);
    match exponent.parse::<isize>() {
        Ok(exponent) if length.max(exponent.unsigned_abs()) <= JSON_DIGITS => Ok(length),
        _ => Err(format!("is JSON with a number whose length or exponent is over {JSON_DIGITS}")),
    }
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn only_what_jsonb_takes_passes() {
        for text in [r#" {"é]": [1, -2.5E+10, true, null, "\\u0000\"1e9999", "\ud83d\ude00"]} "#, "0", "\"\""] {
            assert_eq!(check(text), Ok(()), "{text}");
        }
        let deep = "[".repeat(200) + "]".repeat(200).as_str();
        for text in ["", "{", "1 2", r#"{"\u0000": 1}"#, r#""\ud83d""#, "1e999999", "[-1e-20000]", deep.as_str()] {
            assert!(check(text).is_err(), "{text}");
        }
    }
}
