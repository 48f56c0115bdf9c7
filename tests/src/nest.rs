//! Writes nests from event declarations.

use std::collections::BTreeMap;

use alloy_primitives::Address;
use nuthatch_devchain::workload::{FACTORY, PAIR_CREATED, SWAP, TOKEN, TRANSFER};

#[derive(Clone)]
pub struct NestFiles(BTreeMap<String, String>);

impl NestFiles {
    pub fn on(chain: &str, chain_id: u64) -> Self {
        Self(
            [(
                "nuthatch.toml".to_owned(),
                format!("[nest]\nname = 'test'\nchain = '{chain}'\nchain_id = {chain_id}\n"),
            )]
            .into(),
        )
    }

    pub fn dev() -> Self {
        Self::on("dev", crate::CHAIN_ID)
    }

    /// Has the table `token__transfer`.
    pub fn token() -> Self {
        Self::dev().contract("token", TOKEN, &[TRANSFER])
    }

    /// Adds `factory__pair_created`, `pair__children` and `pair__swap`.
    pub fn with_pairs(self) -> Self {
        self.contract("factory", FACTORY, &[PAIR_CREATED])
            .factory("factory", "PairCreated", "pair", "pair")
            .template("pair", &[SWAP])
    }

    pub fn contract(self, alias: &str, address: Address, events: &[&str]) -> Self {
        self.toml(&format!("[[contracts]]\nalias = '{alias}'\naddress = '{address}'")).abi(alias, events)
    }

    pub fn template(self, name: &str, events: &[&str]) -> Self {
        self.toml(&format!("[[templates]]\nname = '{name}'")).abi(name, events)
    }

    pub fn factory(self, watch: &str, event: &str, param: &str, template: &str) -> Self {
        self.toml(&format!(
            "[[factories]]\nwatch = '{watch}'\nevent = '{event}'\nchild_param = '{param}'\ntemplate = '{template}'"
        ))
    }

    /// Appends lines to `nuthatch.toml`, and so to its last section.
    pub fn toml(mut self, lines: &str) -> Self {
        self.0.get_mut("nuthatch.toml").expect("a nest has one").extend([lines, "\n"]);
        self
    }

    pub fn file(mut self, path: &str, content: &str) -> Self {
        self.0.insert(path.to_owned(), content.to_owned());
        self
    }

    /// Adds an entity, whose key is given as TOML.
    pub fn entity(mut self, name: &str, key: &str, sql: &str) -> Self {
        self.0
            .entry("entities.toml".to_owned())
            .or_default()
            .push_str(&format!("[[entities]]\nname = '{name}'\nkey = {key}\n"));
        self.file(&format!("entities/{name}.sql"), sql)
    }

    /// The argument `files` of a call.
    pub fn argument(&self) -> String {
        format!("files => $nest${}$nest$", serde_json::json!(self.0))
    }

    /// The statement that mounts it.
    pub fn mount(&self, alias: &str) -> String {
        format!("SELECT nuthatch.mount('{alias}', {})", self.argument())
    }

    /// The query that migrates a mount to it. `options` are more arguments, each after a comma.
    pub fn migrate(&self, alias: &str, options: &str) -> String {
        format!(
            "SELECT action, object, breaking, detail FROM nuthatch.migrate('{alias}', {}{options})",
            self.argument()
        )
    }

    pub fn save(&self, folder: &std::path::Path) {
        for (path, content) in &self.0 {
            let path = folder.join(path);
            std::fs::create_dir_all(path.parent().expect("it is in the folder"))
                .and_then(|()| std::fs::write(path, content))
                .expect("it can be written");
        }
    }

    fn abi(self, name: &str, events: &[&str]) -> Self {
        let abi: Vec<_> = events.iter().map(|event| format!("event {event}")).collect();
        self.toml(&format!("abi = 'abis/{name}.json'"))
            .file(&format!("abis/{name}.json"), &serde_json::json!(abi).to_string())
    }
}
