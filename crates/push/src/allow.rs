//! The argument `allow`: what an operator lets a mount's nests reach.

use std::collections::{BTreeMap, BTreeSet};

use nuthatch_nest::Nest;
use serde::{Deserialize, Serialize};

/// Stands for a path that only the operator can choose.
const SOME_PATH: &str = "/path/to/folder";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allow {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    http: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    key_value: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub folders: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    webhooks: BTreeSet<String>,
}

impl Allow {
    pub fn parse(json: &str) -> Result<Self, String> {
        // Serde would also read a struct from an array.
        if !json.trim_start().starts_with('{') {
            return Err("it is not an object".to_owned());
        }
        let mut allow: Self = serde_json::from_str(json).map_err(|cause| cause.to_string())?;
        for hosts in [&mut allow.http, &mut allow.webhooks] {
            *hosts = hosts.iter().map(|host| host.to_ascii_lowercase()).collect();
        }
        if let Some((name, _)) = allow.folders.iter().find(|(_, path)| !path.starts_with('/')) {
            return Err(format!("the path of folder {name:?} is not absolute"));
        }
        Ok(allow)
    }

    /// All that a nest asks for.
    pub fn wanted_by(nest: &Nest) -> Result<Self, String> {
        let mut wanted = Self::default();
        for wishes in nest.annotators.iter().map(|annotator| &annotator.capabilities) {
            wanted.http.extend(wishes.http.iter().cloned());
            wanted.key_value |= wishes.key_value;
            wanted.folders.extend(wishes.folder.clone().map(|name| (name, SOME_PATH.to_owned())));
        }
        for webhook in &nest.webhooks {
            let host = crate::host(&webhook.url).map_err(|cause| format!("webhook {:?}: {cause}", webhook.name))?;
            wanted.webhooks.insert(host);
        }
        Ok(wanted)
    }

    /// What either allows. Of two paths for a folder, the one in `newer` counts.
    pub fn with(&self, newer: &Self) -> Self {
        Self {
            http: &self.http | &newer.http,
            key_value: self.key_value || newer.key_value,
            folders: self.folders.clone().into_iter().chain(newer.folders.clone()).collect(),
            webhooks: &self.webhooks | &newer.webhooks,
        }
    }

    /// In words, each thing in `wanted` that this does not allow.
    pub fn lacks(&self, wanted: &Self) -> Vec<String> {
        let folders = wanted.folders.keys().filter(|name| !self.folders.contains_key(*name));
        let http = wanted.http.difference(&self.http).map(|host| format!("HTTP requests to {host}"));
        http.chain((wanted.key_value && !self.key_value).then(|| "key-value state".to_owned()))
            .chain(folders.map(|name| format!("the folder {name:?}")))
            .chain(wanted.webhooks.difference(&self.webhooks).map(|host| format!("webhooks to {host}")))
            .collect()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is JSON")
    }
}

#[cfg(test)]
mod tests {
    use super::Allow;

    #[test]
    fn one_kind_of_approval_does_not_stand_for_another() {
        let wanted = Allow::parse(r#"{"http": ["a.example"], "webhooks": ["b.example:81"]}"#).unwrap();
        let given = Allow::parse(r#"{"http": ["A.example", "b.example:81"], "webhooks": ["b.example"]}"#).unwrap();
        assert_eq!(given.lacks(&wanted), ["webhooks to b.example:81"]);
        assert!(Allow::parse(&wanted.with(&given).to_json()).unwrap().lacks(&wanted).is_empty());
        for invalid in ["[]", r#"{"https": []}"#, r#"{"folders": {"a": "relative"}}"#] {
            assert!(Allow::parse(invalid).is_err(), "{invalid}");
        }
    }
}
