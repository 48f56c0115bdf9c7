//! JSON text as a `jsonb`, several times faster than `jsonb_in`. The layout is an on-disk format, and
//! so does not change: a container is a count, an entry for each key and each value, and their bytes.

use std::fmt;
use std::ops::Range;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Unexpected, Visitor};

const OBJECT: u32 = 0x2000_0000;
const ARRAY: u32 = 0x4000_0000;

const STRING: u32 = 0;
const FALSE: u32 = 0x2000_0000;
const TRUE: u32 = 0x3000_0000;
const NULL: u32 = 0x4000_0000;
const CONTAINER: u32 = 0x5000_0000;

/// Every so many entries, one has this flag and the end of its bytes in place of their length.
const HAS_OFFSET: u32 = 0x8000_0000;
const OFFSET_STRIDE: usize = 32;

/// An entry has 28 bits for a length, and a value takes at most 8 bytes for each of its text.
const MAX_TEXT_BYTES: usize = 1 << 24;

/// Holds its buffers from one value to the next.
#[derive(Default)]
pub struct Encoder {
    /// The addresses of the text that is being read.
    text: Range<usize>,
    /// Each value is followed by those inside it. In an object, keys and values alternate.
    tokens: Vec<Token>,
    strings: Vec<u8>,
    /// The tokens of the members of the containers that are being written, in the order of their entries.
    members: Vec<usize>,
    out: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Token {
    Plain(u32),
    String {
        start: usize,
        end: usize,
    },
    /// `end` is the token after its last.
    Container {
        kind: u32,
        end: usize,
    },
}

impl Encoder {
    /// The bytes of an array or an object. Anything with a number, a NUL, or a repeated or escaped key is
    /// left to Postgres.
    pub fn encode(&mut self, json: &[u8]) -> Option<&[u8]> {
        self.tokens.clear();
        self.strings.clear();
        self.members.clear();
        self.out.clear();
        let text = std::str::from_utf8(json).ok().filter(|text| text.len() < MAX_TEXT_BYTES)?;
        self.text = json.as_ptr().addr()..json.as_ptr().addr() + json.len();
        let mut input = serde_json::Deserializer::from_str(text);
        self.deserialize(&mut input).and_then(|()| input.end()).ok()?;
        (!self.strings.contains(&0) && self.write(0)? == CONTAINER).then_some(&self.out)
    }

    /// Appends a value's bytes, and returns its type.
    fn write(&mut self, token: usize) -> Option<u32> {
        let (kind, end) = match self.tokens[token] {
            Token::Plain(ty) => return Some(ty),
            Token::String { start, end } => {
                self.out.extend_from_slice(&self.strings[start..end]);
                return Some(STRING);
            }
            Token::Container { kind, end } => (kind, end),
        };
        let (first, mut next) = (self.members.len(), token + 1);
        while next < end {
            self.members.push(next);
            next = if let Token::Container { end, .. } = self.tokens[next] { end } else { next + 1 };
        }
        let entries = self.members.len() - first;
        let count = if kind == OBJECT { self.order_pairs(first)? } else { entries };
        let header = self.out.len().next_multiple_of(4);
        let data = header + 4 + 4 * entries;
        self.out.resize(data, 0);
        self.put(header, kind | count as u32);
        for entry in 0..entries {
            let start = self.out.len();
            let ty = self.write(self.members[first + entry])?;
            let (flag, from) = if entry % OFFSET_STRIDE == 0 { (HAS_OFFSET, data) } else { (0, start) };
            self.put(header + 4 + 4 * entry, ty | flag | (self.out.len() - from) as u32);
        }
        self.members.truncate(first);
        Some(CONTAINER)
    }

    /// Puts the keys first, by length and then by bytes, and the values after. Returns how many pairs there are.
    fn order_pairs(&mut self, first: usize) -> Option<usize> {
        let key = |&[key, _]: &[usize; 2]| match self.tokens[key] {
            Token::String { start, end } => (end - start, &self.strings[start..end]),
            _ => unreachable!("a key is a string"),
        };
        let mut pairs = self.members.split_off(first);
        let (pairs, _) = pairs.as_chunks_mut();
        pairs.sort_unstable_by_key(key);
        self.members.extend([0, 1].into_iter().flat_map(|side| pairs.iter().map(move |pair| pair[side])));
        pairs.is_sorted_by(|a, b| key(a) < key(b)).then_some(pairs.len())
    }

    fn put(&mut self, at: usize, word: u32) {
        self.out[at..at + 4].copy_from_slice(&word.to_ne_bytes());
    }

    fn container<E>(&mut self, kind: u32, fill: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<(), E> {
        let at = self.tokens.len();
        self.tokens.push(Token::Plain(NULL));
        fill(self)?;
        self.tokens[at] = Token::Container { kind, end: self.tokens.len() };
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Encoder {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Encoder {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("anything but a number")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.tokens.push(Token::Plain(NULL));
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.tokens.push(Token::Plain(if value { TRUE } else { FALSE }));
        Ok(())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.tokens.push(Token::String { start: self.strings.len(), end: self.strings.len() + text.len() });
        self.strings.extend_from_slice(text.as_bytes());
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.container(ARRAY, |this| {
            while items.next_element_seed(&mut *this)?.is_some() {}
            Ok(())
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<(), A::Error> {
        self.container(OBJECT, |this| {
            while let Some(key) = pairs.next_key::<&str>()? {
                // Built for arbitrary precision, serde_json passes a number off as an object with a key of its own.
                if !this.text.contains(&key.as_ptr().addr()) {
                    return Err(Error::invalid_type(Unexpected::Other("a number"), &this));
                }
                this.visit_str(key)?;
                pairs.next_value_seed(&mut *this)?;
            }
            Ok(())
        })
    }
}
