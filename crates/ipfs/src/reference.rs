//! The forms in which contracts name a document. Of a URL only the CID and the path are kept.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use cid::multibase::{self, Base};
use cid::multihash::Multihash;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::{Cid, DAG_PB, Failure, RAW, SHA2_256, read_cid};

const MAX_SEGMENTS: usize = 16;
const MAX_NAME_BYTES: usize = 255;
const MAX_CID_CHARS: usize = 300;

/// It leaves room for the longest path with every byte escaped.
const MAX_TEXT_BYTES: usize = 16 << 10;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'/').add(b'?').add(b'#');

/// A CID and a path below it. It is shown as `CID/a/b`, with a CIDv0 in base58, a CIDv1 in base32
/// and the names percent-encoded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reference {
    pub(crate) cid: Cid,
    pub(crate) path: Vec<String>,
}

impl Reference {
    /// Reads the value of a `string`, `bytes` or `bytes32` parameter.
    pub fn find(value: &[u8]) -> Option<Self> {
        str::from_utf8(value).ok().and_then(Self::from_text).or_else(|| Self::from_binary(value))
    }

    fn from_binary(value: &[u8]) -> Option<Self> {
        // Any 32 bytes could be a digest, but zeros and text, padded or not, never are in practice.
        let is_text = value.iter().all(|&byte| byte == 0 || byte.is_ascii_graphic() || byte.is_ascii_whitespace());
        let cid = match value.len() {
            _ if is_text => return None,
            32 => Cid::new_v0(Multihash::wrap(SHA2_256, value).ok()?).ok()?,
            _ => read_cid(value).filter(|cid| [RAW, DAG_PB].contains(&cid.codec()))?,
        };
        Some(Self { cid, path: Vec::new() })
    }

    fn from_text(text: &str) -> Option<Self> {
        let text = text.trim_matches(|c: char| c == '\0' || c.is_whitespace());
        if text.len() > MAX_TEXT_BYTES {
            return None;
        }
        if let Some(bytes) = text.strip_prefix("0x").and_then(|digits| const_hex::decode(digits).ok()) {
            return Self::from_binary(&bytes);
        }
        let text = text.split_once('#').map_or(text, |(before, _)| before);
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, rest) = text.split_once("://").unwrap_or(("ipfs", text));
        if !["ipfs", "http", "https"].iter().any(|known| known.eq_ignore_ascii_case(scheme)) {
            return None;
        }
        if rest.contains("/api/v0/")
            && let Some((_, arg)) = url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "arg")
        {
            return Self::from_segments(&arg.split('/').map(Cow::from).collect::<Vec<_>>());
        }
        let segments = rest.split('/').map(|segment| percent_decode_str(segment).decode_utf8().ok());
        Self::from_segments(&segments.collect::<Option<Vec<_>>>()?)
    }

    /// The CID is the first segment, or its first label before `.ipfs.`, or follows a segment `ipfs`.
    fn from_segments(segments: &[Cow<'_, str>]) -> Option<Self> {
        let (at, cid) = segments.iter().enumerate().find_map(|(i, segment)| {
            let text = match i.checked_sub(1) {
                None => segment.split_once(".ipfs.").map_or(&**segment, |(label, _)| label),
                Some(before) if segments[before] == "ipfs" => &**segment,
                Some(_) => return None,
            };
            Some((i, parse_cid(text)?))
        })?;
        let mut path = Vec::new();
        for segment in &segments[at + 1..] {
            match &**segment {
                "" | "." => {}
                ".." => drop(path.pop()?),
                name if name.len() <= MAX_NAME_BYTES => path.push(name.to_owned()),
                _ => return None,
            }
        }
        (path.len() <= MAX_SEGMENTS).then_some(Self { cid, path })
    }
}

fn parse_cid(text: &str) -> Option<Cid> {
    if text.len() > MAX_CID_CHARS || !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        return None;
    }
    let bytes = if cid::Version::is_v0_str(text) {
        Base::Base58Btc.decode(text).ok()?
    } else {
        multibase::decode(text).ok()?.1
    };
    read_cid(&bytes)
}

impl FromStr for Reference {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        Self::from_text(text).ok_or_else(|| Failure::unusable("it names no IPFS document"))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cid)?;
        self.path.iter().try_for_each(|name| write!(f, "/{}", utf8_percent_encode(name, ESCAPED)))
    }
}
