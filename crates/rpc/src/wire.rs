//! JSON-RPC as bytes. Answers are parsed straight into their final form, with no JSON values between.

mod logs;

use std::fmt;
use std::ops::Range;

use nuthatch_model::{Block, Header, Log, MAX_BLOCK, MAX_TIMESTAMP};
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};

use crate::refusal::{Kind, Refusal};

#[derive(Clone)]
pub(crate) struct Call {
    pub method: &'static str,
    pub params: Value,
}

impl Call {
    pub fn bare(method: &'static str) -> Self {
        Self { method, params: json!([]) }
    }

    pub fn header(block: Block) -> Self {
        Self::tagged(&quantity(block))
    }

    pub fn tagged(tag: &str) -> Self {
        Self { method: "eth_getBlockByNumber", params: json!([tag, false]) }
    }
}

pub(crate) fn quantity(block: Block) -> String {
    format!("{block:#x}")
}

/// One call goes bare and several go as a batch.
pub(crate) fn request(calls: &[Call], first_id: usize) -> String {
    let one = |(i, call): (usize, &Call)| {
        format!(r#"{{"jsonrpc":"2.0","id":{},"method":"{}","params":{}}}"#, first_id + i, call.method, call.params)
    };
    let all = calls.iter().enumerate().map(one).collect::<Vec<_>>().join(",");
    if calls.len() == 1 { all } else { format!("[{all}]") }
}

#[derive(Debug)]
pub(crate) enum Answer {
    Null,
    Number(u64),
    /// A quantity or bytes. Only the caller knows which.
    Text(String),
    Header(Header),
    Logs(Vec<Log>),
}

pub(crate) type Outcome<T = Answer> = Result<T, Refusal>;

impl<'de> Deserialize<'de> for Answer {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(AnswerVisitor)
    }
}

impl Answer {
    pub fn number(self) -> Result<u64, Refusal> {
        match self {
            Self::Number(number) => Ok(number),
            Self::Text(text) => QuantityVisitor.visit_str::<de::value::Error>(&text).map(|n| n.0).map_err(malformed),
            _ => Err(malformed("it is not a number")),
        }
    }

    pub fn header(self) -> Result<Option<Header>, Refusal> {
        match self {
            Self::Header(header) => Ok(Some(header)),
            Self::Null => Ok(None),
            _ => Err(malformed("it is not a block")),
        }
    }

    pub fn logs(self) -> Result<Vec<Log>, Refusal> {
        let Self::Logs(logs) = self else { return Err(malformed("it is not a list of logs")) };
        Ok(logs)
    }
}

pub(crate) fn malformed(cause: impl fmt::Display) -> Refusal {
    Refusal::new(Kind::Transient, format!("the reply is malformed: {cause}"))
}

#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
struct Reply<T> {
    #[serde(default)]
    id: Value,
    #[serde(default, deserialize_with = "present")]
    result: Option<T>,
    error: Option<Value>,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<T>, D::Error> {
    T::deserialize(input).map(Some)
}

/// The outcome of each call in the order of their ids, or the refusal of them all.
pub(crate) fn parse<T: DeserializeOwned>(
    status: u16,
    body: &[u8],
    ids: Range<usize>,
) -> Result<Vec<Outcome<T>>, Refusal> {
    let calls = ids.len();
    let parsed = if body.trim_ascii_start().starts_with(b"[") {
        serde_json::from_slice::<Vec<Reply<T>>>(body)
    } else {
        serde_json::from_slice::<Reply<T>>(body).map(|reply| vec![reply])
    };
    let whole = || {
        let refusal = Refusal::read(status, &String::from_utf8_lossy(&body[..body.len().min(16 << 10)]).into());
        // The words may be another call's, and only a call's own error says that it reverted.
        if refusal.kind == Kind::Reverted { Refusal { kind: Kind::Transient, ..refusal } } else { refusal }
    };
    let replies = match parsed {
        Ok(replies) => replies,
        Err(cause) if status == 200 && (!cause.is_syntax() || cause.column() > 1) => return Err(malformed(cause)),
        Err(_) => return Err(whole()),
    };
    let is_complete = replies.len() == calls;
    let mut outcomes: Vec<Option<Outcome<T>>> = (0..calls).map(|_| None).collect();
    for Reply { id, result, error } in replies {
        let outcome = match (error, result) {
            (Some(error), _) => Err(Refusal::read(status, &error)),
            (None, Some(answer)) if status == 200 => Ok(answer),
            (None, _) => Err(whole()),
        };
        let id = id.as_u64().or_else(|| id.as_str()?.parse().ok());
        match (id.and_then(|id| outcomes.get_mut((id as usize).checked_sub(ids.start)?)), outcome) {
            (_, Err(refusal)) if !is_complete => return Err(refusal),
            (Some(slot @ None), outcome) => *slot = Some(outcome),
            (_, Err(refusal)) => return Err(refusal),
            (_, Ok(_)) => return Err(malformed("it answers a call twice, or one that was not made")),
        }
    }
    let kind = if calls > 1 { Kind::BatchTooLarge } else { Kind::Transient };
    outcomes.into_iter().collect::<Option<_>>().ok_or_else(|| Refusal::new(kind, "the reply leaves calls unanswered"))
}

struct AnswerVisitor;

impl<'de> Visitor<'de> for AnswerVisitor {
    type Value = Answer;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a block or logs")
    }

    fn visit_unit<E>(self) -> Result<Answer, E> {
        Ok(Answer::Null)
    }

    fn visit_u64<E>(self, number: u64) -> Result<Answer, E> {
        Ok(Answer::Number(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Answer, E> {
        Ok(Answer::Text(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Answer, A::Error> {
        let header = WireHeader::deserialize(MapAccessDeserializer::new(map))?;
        Ok(Answer::Header(Header {
            number: header.number.at_most(MAX_BLOCK, "block number")?,
            hash: header.hash.0.into(),
            parent: header.parent_hash.0.into(),
            timestamp: header.timestamp.at_most(MAX_TIMESTAMP, "timestamp")?,
        }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Answer, A::Error> {
        logs::read(items).map(Answer::Logs)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireHeader {
    number: Quantity,
    hash: Hex<32>,
    parent_hash: Hex<32>,
    timestamp: Quantity,
}

pub(crate) struct Hex<const N: usize>(pub [u8; N]);

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        const_hex::decode_to_array(<&[u8]>::deserialize(input)?).map(Self).map_err(de::Error::custom)
    }
}

/// A hex string, or on some chains a JSON number.
pub(crate) struct Quantity(u64);

impl Quantity {
    pub fn at_most<E: de::Error>(self, limit: i64, what: &str) -> Result<i64, E> {
        i64::try_from(self.0)
            .ok()
            .filter(|&n| n <= limit)
            .ok_or_else(|| E::custom(format!("{what} {} is too large", self.0)))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(QuantityVisitor)
    }
}

struct QuantityVisitor;

impl Visitor<'_> for QuantityVisitor {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_u64<E>(self, number: u64) -> Result<Quantity, E> {
        Ok(Quantity(number))
    }

    #[inline]
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        match text.strip_prefix("0x") {
            Some("") => Ok(0),
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        }
        .map(Quantity)
        .map_err(E::custom)
    }
}
