//! `nuthatch.toml`, as written and as checked.

use std::collections::BTreeMap;

use alloy_primitives::Address;
use nuthatch_model::{Block, MAX_BLOCK, Timestamps};
use serde::Deserialize;
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Value};

use crate::sources::Declared;
use crate::{Dialect, Emitter, Error, Package, Result, Text};

/// The sections that are built, and their keys.
const SECTIONS: [(&str, &[&str]); 9] = [
    ("nest", &["name", "chain", "chain_id", "rpc_urls", "schema_version", "block_timestamps", "dialect"]),
    ("contracts", &["alias", "address", "abi", "start_block", "events"]),
    ("templates", &["name", "abi", "events", "filter"]),
    ("factories", &["watch", "event", "child_param", "template", "start"]),
    ("calls", &["name", "contract", "calldata", "every", "start", "on", "signature", "contract_column", "args"]),
    (
        "extract",
        &[
            "blocks",
            "l1_blocks",
            "top_level_calls",
            "tx_from",
            "start_block",
            "contracts",
            "selectors",
            "traces",
            "state",
            "unbounded",
        ],
    ),
    ("handlers", &["name", "component", "inputs", "columns", "capabilities"]),
    ("ipfs", &["name", "on", "cid_column", "cid_json_path", "json_match", "rows"]),
    ("webhooks", &["name", "table", "url", "where", "batch_max", "finality", "since", "secret"]),
];

/// The keys of a file that has no sections, and describes one contract.
const FLAT_KEYS: [&str; 4] = ["chain", "chain_id", "address", "rpc_urls"];

const UNSUPPORTED_FILES: [&str; 3] = ["nest.star", "folds/", "graph/history.toml"];

pub(crate) struct Manifest {
    pub file: Text,
    pub name: String,
    pub chain: String,
    pub chain_id: i64,
    pub rpc_urls: Vec<String>,
    pub dialect: Dialect,
    pub timestamps: Timestamps,
    pub contracts: Vec<Contract>,
    pub templates: Vec<Template>,
    pub factories: Vec<Factory>,
    pub sources: Declared,
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Contract {
    pub alias: Spanned<String>,
    pub address: Spanned<String>,
    pub abi: Spanned<String>,
    pub start_block: Option<Spanned<Block>>,
    #[serde(default)]
    pub events: Vec<Spanned<String>>,
}

#[derive(Deserialize)]
pub(crate) struct Template {
    pub name: Spanned<String>,
    pub abi: Spanned<String>,
    #[serde(default)]
    pub events: Vec<Spanned<String>>,
    pub filter: Option<Filter>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Filter {
    Topic0,
}

#[derive(Deserialize)]
pub(crate) struct Factory {
    pub watch: Spanned<String>,
    pub event: Spanned<String>,
    pub child_param: Spanned<String>,
    pub template: Spanned<String>,
    pub start: Option<Spanned<Block>>,
}

#[derive(Deserialize)]
struct Sections {
    nest: Head,
    #[serde(default)]
    contracts: Vec<Contract>,
    #[serde(default)]
    templates: Vec<Template>,
    #[serde(default)]
    factories: Vec<Factory>,
}

#[derive(Deserialize)]
struct Head {
    name: Option<String>,
    chain: String,
    chain_id: Spanned<i64>,
    #[serde(default)]
    rpc_urls: Vec<String>,
    schema_version: Option<Spanned<u32>>,
    block_timestamps: Option<Spanned<Value>>,
    dialect: Option<Dialect>,
}

#[derive(Deserialize)]
struct Flat {
    address: Spanned<String>,
}

impl Manifest {
    pub fn read(package: &Package) -> Result<Self> {
        let missing = || Error::new("nuthatch.toml", "is missing", "Every nest has this file at its top.");
        let file = package.text("nuthatch.toml")?.ok_or_else(missing)?;
        if let Some(path) = UNSUPPORTED_FILES.iter().find(|path| package.has(path)) {
            return Err(Error::new(path, "is not supported", "Remove it to mount the rest of the nest.").unsupported());
        }
        let is_flat = file.toml::<BTreeMap<String, Value>>()?.contains_key("address");
        let warnings = check_keys(&file, is_flat)?;
        let Sections { nest, contracts, templates, factories } = if is_flat { flat(&file)? } else { file.toml()? };

        if *nest.chain_id.get_ref() <= 0 {
            return Err(file.error(nest.chain_id.span(), "chain_id must be above 0", "Give the chain's numeric id."));
        }
        if let Some(version) = nest.schema_version.as_ref().filter(|version| !(1..=2).contains(version.get_ref())) {
            let problem = format!("schema_version {version} is not supported");
            return Err(file.error(version.span(), problem, "Use version 1 or 2.").unsupported());
        }
        let sources: Declared = file.toml()?;
        if contracts.is_empty() && !sources.stands_alone() {
            let remedy = "Add a [[contracts]] section with an alias, an address and an abi.";
            return Err(Error::new(&file.path, "declares no contracts", remedy));
        }
        let standalone = nest.schema_version.is_some() || package.has("schema.json");
        Ok(Self {
            timestamps: timestamps(&file, nest.block_timestamps.as_ref())?,
            dialect: nest.dialect.unwrap_or(if standalone { Dialect::Duckdb } else { Dialect::Postgres }),
            name: nest.name.unwrap_or_else(|| "nest".to_owned()),
            chain: nest.chain,
            chain_id: nest.chain_id.into_inner(),
            rpc_urls: nest.rpc_urls,
            file,
            contracts,
            templates,
            factories,
            sources,
            warnings,
        })
    }

    pub fn address(&self, text: &Spanned<String>) -> Result<Address> {
        match text.get_ref().trim().to_ascii_lowercase().parse::<Address>() {
            Ok(address) if !address.is_zero() => Ok(address),
            _ => {
                Err(self.error(text, "is not a contract address", "An address is 0x and 40 hex digits, not all zero."))
            }
        }
    }

    pub fn block(&self, number: Option<&Spanned<Block>>) -> Result<Block> {
        match number {
            None => Ok(0),
            Some(number) if (0..=MAX_BLOCK).contains(number.get_ref()) => Ok(*number.get_ref()),
            Some(number) => Err(self.error(number, "is not a block number", format!("Use 0 to {MAX_BLOCK}."))),
        }
    }

    pub fn emitter(&self, contract: &Contract) -> Result<Emitter> {
        Ok(Emitter {
            address: Some(self.address(&contract.address)?),
            start: self.block(contract.start_block.as_ref())?,
        })
    }

    /// An error that quotes a value and names its line.
    pub fn error<T: std::fmt::Debug>(
        &self,
        value: &Spanned<T>,
        problem: impl AsRef<str>,
        remedy: impl Into<String>,
    ) -> Error {
        self.file.error(value.span(), format!("{:?} {}", value.get_ref(), problem.as_ref()), remedy)
    }
}

fn flat(file: &Text) -> Result<Sections> {
    let Flat { address } = file.toml()?;
    let implied = |text: &str| Spanned::new(address.span(), text.to_owned());
    let (alias, abi) = (implied("c0"), implied("abi.json"));
    let contract = Contract { alias, abi, address, start_block: None, events: Vec::new() };
    Ok(Sections { nest: file.toml()?, contracts: vec![contract], templates: Vec::new(), factories: Vec::new() })
}

fn timestamps(file: &Text, setting: Option<&Spanned<Value>>) -> Result<Timestamps> {
    let Some(setting) = setting else { return Ok(Timestamps::Always) };
    match setting.get_ref() {
        Value::Boolean(true) => Ok(Timestamps::Always),
        Value::Boolean(false) => Ok(Timestamps::Never),
        Value::String(word) if word.eq_ignore_ascii_case("lazy") => Ok(Timestamps::Lazy),
        _ => Err(file.error(setting.span(), "block_timestamps has an unknown value", "Use true, false or \"lazy\".")),
    }
}

/// Refuses a section that is not built, and returns a warning for each unknown key.
fn check_keys(file: &Text, is_flat: bool) -> Result<Vec<String>> {
    let Ok(document) = DeTable::parse(&file.content) else { return Ok(Vec::new()) };
    let mut warnings = Vec::new();
    let mut check = |key: &Spanned<std::borrow::Cow<'_, str>>, known: &[&str]| {
        let name = key.get_ref().as_ref();
        if known.contains(&name) {
            return Ok(());
        }
        // A known key in another spelling was meant to take effect, so it may not be passed over.
        let plain = |key: &str| key.to_ascii_lowercase().replace(['_', '-'], "");
        if let Some(meant) = known.iter().find(|known| plain(known) == plain(name)) {
            return Err(file.error(key.span(), format!("key {name:?} is misspelled"), format!("Write {meant}.")));
        }
        warnings.push(file.error(key.span(), format!("unknown key {name:?} has no effect"), "").to_string());
        Ok(())
    };
    for (key, value) in document.get_ref() {
        let entries: Vec<&DeTable<'_>> = match value.get_ref() {
            DeValue::Table(table) => vec![table],
            DeValue::Array(items) => items.iter().filter_map(|item| item.get_ref().as_table()).collect(),
            _ => Vec::new(),
        };
        match SECTIONS.iter().find(|(name, _)| *name == key.get_ref()) {
            Some((_, known)) => entries.iter().flat_map(|entry| entry.keys()).try_for_each(|key| check(key, known))?,
            None if entries.is_empty() => check(key, if is_flat { &FLAT_KEYS } else { &[] })?,
            None => {
                let built = SECTIONS.map(|(name, _)| name).join(", ");
                let problem = format!("section [{}] is not supported", key.get_ref());
                return Err(file
                    .error(key.span(), problem, format!("The supported sections are {built}."))
                    .unsupported());
            }
        }
    }
    Ok(warnings)
}
