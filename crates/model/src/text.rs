//! A Solidity `string` is any bytes, while Postgres refuses NUL and invalid UTF-8.
//!
//! Each such byte becomes the private-use character `U+10FE00` plus its value. A character that is
//! itself in that range is replaced byte by byte too, so the original can always be recovered.

use std::borrow::Cow;
use std::ops::RangeInclusive;

const STAND_INS: RangeInclusive<char> = '\u{10FE00}'..='\u{10FEFF}';

pub fn from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    let replaced = |c: char| c == '\0' || STAND_INS.contains(&c);
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains(replaced)
    {
        return text.into();
    }
    let stand_in = |byte: u8| STAND_INS.clone().nth(byte.into()).expect("there are 256 stand-ins");
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if replaced(c) {
                text.extend(c.encode_utf8(&mut [0; 4]).bytes().map(stand_in));
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().iter().copied().map(stand_in));
    }
    text.into()
}

pub fn to_bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        if STAND_INS.contains(&c) {
            bytes.push(c as u8);
        } else {
            bytes.extend(c.encode_utf8(&mut [0; 4]).bytes());
        }
    }
    bytes
}

/// `0x` hex in lower case, and any other text as it is.
pub fn fold_hex(text: &str) -> String {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    if digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit())) {
        text.to_ascii_lowercase()
    } else {
        text.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back() {
        let cases: [&[u8]; 5] = [b"plain", b"a\0b", b"\xff\xfe", b"\xe2\x82", "\u{10FE41}€".as_bytes()];
        for bytes in cases {
            let text = from_bytes(bytes);
            assert!(!text.contains('\0'));
            assert_eq!(to_bytes(&text), bytes);
        }
        assert_eq!(from_bytes(b"a\0\xff"), "a\u{10FE00}\u{10FEFF}");
    }
}
