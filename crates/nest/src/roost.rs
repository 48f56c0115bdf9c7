//! `mounts.toml` and the older `roost.toml`: the chains and mounts that a database is to have.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::{Spanned, Value};

use crate::{Error, Exposure, Query, Result, Text};

pub struct Roost {
    pub name: String,
    pub chains: Vec<Chain>,
    pub mounts: Vec<Mount>,
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
pub struct Chain {
    pub chain: String,
    pub chain_id: Option<i64>,
    #[serde(default)]
    pub rpc_urls: Vec<String>,
    pub finality_depth: Option<u32>,
}

pub struct Mount {
    pub alias: String,
    pub tenant: String,
    pub folder: PathBuf,
    /// If the folder is absent, this may name a nest that the database has.
    pub nid: Option<String>,
    pub exposure: Exposure,
}

#[derive(Deserialize)]
struct File {
    #[serde(alias = "roost")]
    runtime: Head,
    #[serde(default)]
    chains: Vec<Chain>,
    #[serde(default)]
    mounts: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
struct Head {
    name: String,
    default_tenant: Option<String>,
    #[serde(default)]
    nests: Vec<Spanned<String>>,
    chain: Option<String>,
    chain_id: Option<i64>,
    #[serde(default)]
    rpc_urls: Vec<String>,
}

#[derive(Deserialize)]
struct Entry {
    alias: String,
    tenant: Option<String>,
    nid: String,
    sql: Option<String>,
    #[serde(default)]
    queries: Vec<Query>,
}

/// The keys that take effect, in any section.
const KEYS: [&str; 12] = [
    "name",
    "default_tenant",
    "nests",
    "chain",
    "chain_id",
    "rpc_urls",
    "finality_depth",
    "alias",
    "tenant",
    "nid",
    "sql",
    "queries",
];

impl Roost {
    /// `path` is the file, or the folder that has it.
    pub fn read(path: &Path) -> Result<Self> {
        let path = ["mounts.toml", "roost.toml"]
            .iter()
            .map(|name| path.join(name))
            .find(|file| file.is_file())
            .unwrap_or(path.into());
        let file = Text::decode(&path.to_string_lossy(), &crate::package::read_file(&path)?)?;
        let File { runtime, mut chains, mounts: entries } = file.toml()?;
        let Head { name, default_tenant, nests, chain, chain_id, rpc_urls } = runtime;
        chains.extend(chain.map(|chain| Chain { chain, chain_id, rpc_urls, finality_depth: None }));

        let tenant = default_tenant.unwrap_or_else(|| "default".to_owned());
        let folder = |parent: &str, name: &str, at| match crate::names::is_plain(name)
            || name.parse::<nuthatch_model::Nid>().is_ok()
        {
            true => Ok(path.with_file_name(parent).join(name)),
            false => {
                Err(file.error(at, format!("{name:?} cannot name a nest's folder"), "Use letters, digits, _ and -."))
            }
        };
        let mut mounts = Vec::new();
        for entry in entries {
            let (at, entry) = (entry.span(), entry.into_inner());
            let exposure = match (entry.sql.map(|sql| sql.to_ascii_lowercase()).as_deref(), entry.queries.is_empty()) {
                (None | Some("open"), true) => Exposure::Open,
                (Some("deny"), _) => Exposure::Deny,
                (Some("allowlist"), false) => Exposure::Allowlist(entry.queries),
                _ => {
                    let remedy = "Use sql = \"open\" or \"deny\" alone, or \"allowlist\" with [[mounts.queries]].";
                    return Err(file.error(
                        at,
                        format!("mount {:?} has sql and queries that do not fit", entry.alias),
                        remedy,
                    ));
                }
            };
            let (folder, tenant) = (folder("data", &entry.nid, at)?, entry.tenant.unwrap_or_else(|| tenant.clone()));
            mounts.push(Mount { alias: entry.alias, tenant, folder, nid: Some(entry.nid), exposure });
        }
        for nest in nests.iter().filter(|_| mounts.is_empty()).collect::<Vec<_>>() {
            let (alias, folder) = (nest.get_ref().clone(), folder("nests", nest.get_ref(), nest.span())?);
            mounts.push(Mount { alias, tenant: tenant.clone(), folder, nid: None, exposure: Exposure::Open });
        }
        let mut seen = std::collections::HashSet::new();
        if let Some(twice) =
            mounts.iter().find(|m| !seen.insert([&m.tenant, &m.alias].map(|name| name.to_ascii_lowercase())))
        {
            return Err(Error::new(
                &file.path,
                format!("lists the mount {:?} twice", twice.alias),
                "Remove one of the two.",
            ));
        }
        Ok(Self { name, chains, mounts, warnings: unused_keys(&file)? })
    }
}

fn unused_keys(file: &Text) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (section, value) in file.toml::<BTreeMap<String, Value>>()? {
        let entries =
            value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice).iter().filter_map(Value::as_table);
        let unused = entries.flat_map(|entry| entry.keys()).filter(|key| !KEYS.contains(&key.as_str()));
        warnings.extend(
            unused.map(|key| format!("{}: key {key:?} of [{}] has no effect", file.path, section.escape_debug())),
        );
    }
    Ok(warnings)
}
