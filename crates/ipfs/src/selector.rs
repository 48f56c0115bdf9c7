//! `cid_json_path` and `json_match`: the references inside a column that holds JSON.

use std::collections::{BTreeMap, HashSet};

use serde_json::value::RawValue;

use crate::{Reference, fields};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    /// The top-level key that has the reference.
    pub key: String,
    /// The values that an object's other keys must have.
    pub matching: BTreeMap<String, String>,
}

impl Selector {
    /// The references in an object or an array of objects, in order and each once.
    pub fn find(&self, json: &[u8]) -> Vec<Reference> {
        let keys: Vec<&str> = std::iter::once(&self.key).chain(self.matching.keys()).map(String::as_str).collect();
        let mut seen = HashSet::new();
        let objects = fields::elements(json, usize::MAX).unwrap_or_default();
        let found = objects.into_iter().filter_map(|object| self.select(object, &keys));
        found.filter(|reference| seen.insert(reference.clone())).collect()
    }

    fn select(&self, object: &RawValue, keys: &[&str]) -> Option<Reference> {
        let values = fields::pick(object, keys)?;
        for (value, wanted) in values[1..].iter().zip(self.matching.values()) {
            if fields::unquoted((*value)?) != wanted.as_str() {
                return None;
            }
        }
        fields::string(values[0]?)?.parse().ok()
    }
}
