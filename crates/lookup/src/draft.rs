//! The files of a nest of one contract.

use alloy_primitives::{Address, B256};
use nuthatch_model::Block;
use nuthatch_nest::{Nest, Package, Recipe};

use crate::{Chain, Error, ErrorKind};

pub(crate) struct Draft<'a> {
    pub alias: &'a str,
    pub chain: &'a Chain,
    pub address: Address,
    pub start_block: Block,
    pub events: &'a [String],
    pub abi: String,
}

impl Draft<'_> {
    /// They name no endpoint, since a nest is shared and a URL may hold a key.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let path = format!("abis/{}.json", self.alias);
        let [alias, chain, abi] = [self.alias, self.chain.name.as_str(), path.as_str()].map(toml::Value::from);
        let (chain_id, address, start_block) = (self.chain.id, self.address, self.start_block);
        let mut manifest = format!(
            "[nest]\nname = {alias}\nchain = {chain}\nchain_id = {chain_id}\n\n\
            [[contracts]]\nalias = {alias}\naddress = \"{address}\"\nstart_block = {start_block}\nabi = {abi}\n"
        );
        if !self.events.is_empty() {
            manifest += &format!("events = {}\n", toml::Value::from(self.events.to_vec()));
        }
        vec![("nuthatch.toml".to_owned(), manifest.into_bytes()), (path, self.abi.clone().into_bytes())]
    }

    /// Loads the nest, and returns the topic0 of each event that it indexes.
    pub fn topics(&self) -> Result<Vec<B256>, Error> {
        let nest = Package::from_files(self.files()).and_then(|package| Nest::load(&package));
        let nest = nest.map_err(|cause| Error::new(ErrorKind::Invalid, cause.to_string(), cause.remedy))?;
        let topics = nest.feeds().filter_map(|feed| match &feed.recipe {
            Recipe::Decoded(matcher) => Some(matcher.event.topic0),
            _ => None,
        });
        Ok(topics.collect())
    }
}
