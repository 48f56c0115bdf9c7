//! Picks values out of JSON without building a tree, which for a large document would take many
//! times its size and would round its numbers.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The elements of an array, or anything else as the one element.
pub(crate) fn elements(json: &[u8], most: usize) -> Result<Vec<&RawValue>, String> {
    let invalid = |cause: serde_json::Error| format!("it is not JSON: {cause}");
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let is_array = json.trim_ascii_start().starts_with(b"[");
    // Counting comes first, because it takes no memory.
    let count = if is_array { serde_json::from_slice::<Vec<IgnoredAny>>(json).map_err(invalid)?.len() } else { 1 };
    if count > most {
        return Err(format!("it has {count} elements, and at most {most} are allowed"));
    }
    let parsed =
        if is_array { serde_json::from_slice(json) } else { serde_json::from_slice(json).map(|one| vec![one]) };
    parsed.map_err(invalid)
}

/// The value of each key, unless it is missing or null. `None` means that `object` is not one.
pub(crate) fn pick<'a>(object: &'a RawValue, keys: &[&str]) -> Option<Vec<Option<&'a RawValue>>> {
    serde_json::Deserializer::from_str(object.get()).deserialize_map(Picker(keys)).ok()
}

pub(crate) fn string(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok()
}

/// The content of a string, or any other value as it is written.
pub(crate) fn unquoted(value: &RawValue) -> Cow<'_, str> {
    string(value).map_or(Cow::Borrowed(value.get()), Cow::Owned)
}

struct Picker<'k>(&'k [&'k str]);

impl<'de> Visitor<'de> for Picker<'_> {
    type Value = Vec<Option<&'de RawValue>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut values = vec![None; self.0.len()];
        // Of a repeated key the last counts, as in jsonb.
        while let Some((key, value)) = map.next_entry::<String, Option<&'de RawValue>>()? {
            for (slot, wanted) in values.iter_mut().zip(self.0) {
                if key == *wanted {
                    *slot = value;
                }
            }
        }
        Ok(values)
    }
}
