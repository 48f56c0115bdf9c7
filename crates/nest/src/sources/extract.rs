//! `[extract]`: tables of blocks, and of the transactions sent to the nest's contracts.

use std::collections::BTreeMap;

use alloy_primitives::hex;
use nuthatch_model::Block;
use serde::Deserialize;
use toml::Spanned;

use super::{Builder, is_events};
use crate::names::snake;
use crate::tables::{MAX_TABLES, abi_file, prefix};
use crate::{Callee, Derived, Error, Function, Result, abi};

/// Chains whose blocks are known to have no `l1BlockNumber`.
const WITHOUT_L1_NUMBERS: [i64; 7] = [1, 10, 56, 100, 137, 143, 8453];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Section {
    pub blocks: bool,
    pub top_level_calls: bool,
    pub tx_from: bool,
    l1_blocks: Option<Spanned<bool>>,
    start_block: Option<Spanned<Block>>,
    contracts: Vec<Spanned<String>>,
    selectors: Vec<Spanned<String>>,
    traces: Option<Spanned<bool>>,
    state: Option<Spanned<bool>>,
}

impl Builder<'_> {
    pub(super) fn extract(&mut self, section: &Section) -> Result<()> {
        let manifest = self.manifest;
        let place = |flag: &Option<Spanned<bool>>| flag.as_ref().filter(|flag| *flag.get_ref()).map(Spanned::span);
        if let Some(at) = place(&section.traces).or(place(&section.state)) {
            let remedy = "Use top_level_calls for transactions, and [[calls]] for state.";
            return Err(manifest.file.error(at, "traces and state cannot be extracted", remedy).unsupported());
        }
        if let Some(at) = place(&section.l1_blocks) {
            if section.blocks {
                let remedy = "Remove l1_blocks: blocks has l1_block_number too.";
                return Err(manifest.file.error(at, "l1_blocks cannot be combined with blocks", remedy));
            }
            if WITHOUT_L1_NUMBERS.contains(&manifest.chain_id) {
                let problem = format!("the blocks of chain {} have no L1 block number", manifest.chain_id);
                return Err(manifest.file.error(at, problem, "Remove l1_blocks, which is for Arbitrum chains."));
            }
            let events = self.tables.iter().filter(|table| is_events(table)).map(|table| table.feed.clone()).collect();
            let name = self.names.take("l1_blocks");
            self.add(name, "The L1 block of each block that has events".to_owned(), Derived::L1Blocks(events));
        }
        if section.blocks {
            let (name, start) = (self.names.take("blocks"), self.start(section.start_block.as_ref())?);
            self.add(name, "Every block".to_owned(), Derived::Blocks { start });
        }
        let selectors = self.scope(section)?;
        if section.top_level_calls { self.transactions(section, selectors) } else { Ok(()) }
    }

    /// Checks the aliases and the selectors that narrow the decoding of calls, and gives the latter.
    fn scope(&self, section: &Section) -> Result<Vec<[u8; 4]>> {
        let manifest = self.manifest;
        let is_declared =
            |alias: &Spanned<String>| manifest.contracts.iter().any(|c| prefix(&c.alias) == prefix(alias));
        if let Some(alias) = section.contracts.iter().find(|alias| !is_declared(alias)) {
            return Err(manifest.error(alias, "is not the alias of a contract", "Declare it under [[contracts]]."));
        }
        let selector = |text: &Spanned<String>| {
            let selector: Option<[u8; 4]> = hex::decode_to_array(text.get_ref().trim()).ok();
            selector.ok_or_else(|| manifest.error(text, "is not a selector", "A selector is 0x and 8 hex digits."))
        };
        section.selectors.iter().map(selector).collect()
    }

    fn transactions(&mut self, section: &Section, selectors: Vec<[u8; 4]>) -> Result<()> {
        let manifest = self.manifest;
        // Contracts that share an alias share a table for each function that they have in common.
        let mut aliases: BTreeMap<String, BTreeMap<String, Callee>> = BTreeMap::new();
        let (mut abis, mut contracts) = (BTreeMap::<String, Vec<Function>>::new(), Vec::new());
        for contract in &manifest.contracts {
            let (alias, emitter) = (prefix(&contract.alias), manifest.emitter(contract)?);
            if !section.contracts.is_empty() && !section.contracts.iter().any(|wanted| prefix(wanted) == alias) {
                continue;
            }
            contracts.push(emitter);
            let path = contract.abi.get_ref().as_str();
            if !abis.contains_key(path) {
                let functions = abi::functions(&abi_file(self.package, manifest, &contract.abi)?)?;
                abis.insert(path.to_owned(), functions);
            }
            let callees = aliases.entry(alias).or_default();
            for function in abis[path].iter().filter(|f| selectors.is_empty() || selectors.contains(&f.selector)) {
                let new = || Callee { contracts: Vec::new(), function: function.clone() };
                callees.entry(function.signature()).or_insert_with(new).contracts.push(emitter);
            }
            if self.tables.len() + aliases.values().map(BTreeMap::len).sum::<usize>() >= MAX_TABLES {
                let problem = format!("top_level_calls takes the nest past {MAX_TABLES} tables");
                return Err(Error::new(&manifest.file.path, problem, "Narrow it with contracts or selectors."));
            }
        }
        let mut decoded = Vec::new();
        for (alias, callees) in aliases {
            let suffixes: Vec<_> = callees.values().map(|callee| snake(&callee.function.name)).collect();
            for ((signature, callee), suffix) in callees.into_iter().zip(&suffixes) {
                let mut table = format!("{alias}__call_{suffix}");
                if suffixes.iter().filter(|other| *other == suffix).count() > 1 {
                    table = format!("{table}_{}", hex::encode(&callee.function.selector[..2]));
                }
                let name = self.names.take(&table);
                self.add(name, format!("function {signature}"), Derived::Transactions(callee.clone()));
                decoded.push(callee);
            }
        }
        if !contracts.is_empty() {
            let name = self.names.take("calls_raw");
            let comment = "Transactions to the nest's contracts that no function decodes".to_owned();
            self.add(name, comment, Derived::RawTransactions { contracts, selectors, decoded });
        }
        Ok(())
    }
}
