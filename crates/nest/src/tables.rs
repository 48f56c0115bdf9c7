//! Derives a nest's tables from its contracts, templates and factories.

use std::collections::HashMap;
use std::sync::Arc;

use alloy_dyn_abi::DynSolType;
use alloy_primitives::{B256, hex};
use toml::Spanned;

use crate::manifest::{Factory, Manifest, Template};
use crate::names::{Names, snake};
use crate::{Emitter, Event, Feed, Matcher, Package, Recipe, Result, Rival, Rule, Source, Table, Text, abi};

pub(crate) const MAX_TABLES: usize = 5_000;
const MAX_DISCOVERY_DEPTH: usize = 3;

/// The events that one alias or template selects.
struct Entry {
    prefix: String,
    events: Vec<Arc<Event>>,
}

/// The tables of one alias or template, as matchers.
type Matchers = Vec<(Matcher, Vec<Emitter>)>;

struct Builder<'a> {
    package: &'a Package,
    manifest: &'a Manifest,
    abis: HashMap<String, Vec<Arc<Event>>>,
    /// Every event of a declared contract, in the order that a log is offered to them.
    offers: HashMap<B256, Vec<(String, Rival)>>,
    matchers: HashMap<String, Matchers>,
    names: Names,
    tables: Vec<Table>,
}

pub(crate) fn build(package: &Package, manifest: &Manifest) -> Result<Vec<Table>> {
    let mut builder = Builder {
        package,
        manifest,
        abis: HashMap::new(),
        offers: HashMap::new(),
        matchers: HashMap::new(),
        names: Names::default(),
        tables: Vec::new(),
    };
    builder.contracts()?;
    builder.templates()?;
    Ok(builder.tables)
}

impl Builder<'_> {
    fn contracts(&mut self) -> Result<()> {
        let manifest = self.manifest;
        let mut entries: Vec<(&Spanned<String>, Entry)> = Vec::new();
        for contract in &manifest.contracts {
            let emitter = manifest.emitter(contract)?;
            let entry = self.entry(&contract.alias, &contract.abi, &contract.events)?;
            for event in &entry.events {
                let offer = (entry.prefix.clone(), Rival { emitter, event: event.clone() });
                self.offers.entry(event.topic0).or_default().push(offer);
            }
            entries.push((&contract.alias, entry));
        }
        for (alias, first) in &entries {
            if self.matchers.contains_key(&first.prefix) {
                continue;
            }
            let mut events: Vec<&Arc<Event>> = Vec::new();
            for event in entries.iter().filter(|(_, e)| e.prefix == first.prefix).flat_map(|(_, e)| &e.events) {
                if !events.contains(&event) {
                    events.push(event);
                }
            }
            let matchers = events.into_iter().map(|event| self.contract_matcher(&first.prefix, event)).collect();
            self.add_tables(alias, matchers, false)?;
        }
        Ok(())
    }

    /// One alias may name several addresses, and one address may have several aliases.
    fn contract_matcher(&self, prefix: &str, event: &Arc<Event>) -> (Matcher, Vec<Emitter>) {
        let offers = &self.offers[&event.topic0];
        let is_own = |(alias, offer): &(String, Rival)| alias == prefix && offer.event == *event;
        let mut first_own = HashMap::new();
        for (i, own) in offers.iter().enumerate().filter(|(_, offer)| is_own(offer)) {
            first_own.entry(own.1.emitter.address).or_insert(i);
        }
        let (mut contracts, mut rivals, mut later) = (Vec::new(), Vec::new(), Vec::new());
        for (i, offer) in offers.iter().enumerate() {
            match first_own.get(&offer.1.emitter.address) {
                _ if is_own(offer) => contracts.push(offer.1.emitter),
                Some(&own) if i < own => rivals.push(offer.1.clone()),
                Some(_) => later.push(offer.1.emitter),
                None => {}
            }
        }
        (Matcher { event: event.clone(), source: Source::Contracts(contracts), rivals }, later)
    }

    /// Adds each template once everything that announces its children has been added.
    fn templates(&mut self) -> Result<()> {
        let manifest = self.manifest;
        let is_template = |name: &Spanned<String>| manifest.templates.iter().any(|t| same(&t.name, name));
        for factory in &manifest.factories {
            if !is_template(&factory.template) {
                return Err(manifest.error(&factory.template, "is not a template", "Declare it under [[templates]]."));
            }
            if !is_template(&factory.watch) && !self.matchers.contains_key(&prefix(&factory.watch)) {
                let remedy = "Watch a contract's alias or a template's name.";
                return Err(manifest.error(&factory.watch, "is not declared", remedy));
            }
        }
        let mut waiting: Vec<&Template> = manifest.templates.iter().collect();
        while let Some(first) = waiting.first() {
            let rules = |template: &Template| {
                manifest.factories.iter().filter(|f| same(&f.template, &template.name)).collect::<Vec<_>>()
            };
            let ready = |t: &&Template| rules(t).iter().all(|rule| self.matchers.contains_key(&prefix(&rule.watch)));
            let Some(next) = waiting.iter().position(ready) else {
                let remedy = "A template cannot announce itself, directly or through others.";
                return Err(manifest.error(&first.name, "is discovered in a circle", remedy));
            };
            let template = waiting.remove(next);
            self.template(template, &rules(template))?;
        }
        Ok(())
    }

    fn template(&mut self, template: &Template, factories: &[&Factory]) -> Result<()> {
        let manifest = self.manifest;
        let any_child = Emitter { address: None, start: 0 };
        let entry = self.entry(&template.name, &template.abi, &template.events)?;
        if self.matchers.contains_key(&entry.prefix) {
            let remedy = "Give the template a name that no contract or other template has.";
            return Err(manifest.error(&template.name, "is declared twice", remedy));
        }
        let mut rules: Vec<Rule> = Vec::new();
        for factory in factories {
            let rule = self.rule(factory)?;
            if rules.iter().any(|other| other.identity() == rule.identity()) {
                return Err(manifest.error(&factory.event, "has the same rule twice", "Remove one of the two."));
            }
            rules.push(rule);
        }
        let children = Feed::new(manifest.chain_id, manifest.timestamps, Recipe::Children(rules));
        if children.depth() >= MAX_DISCOVERY_DEPTH {
            let problem = format!("is more than {MAX_DISCOVERY_DEPTH} discoveries from a declared contract");
            return Err(manifest.error(&template.name, problem, "Declare one of the factories under [[contracts]]."));
        }
        self.tables.push(Table {
            name: self.names.take(&format!("{}__children", entry.prefix)),
            comment: format!("Contracts discovered for template {}", entry.prefix),
            feed: children.clone(),
            undecoded: None,
            by_topic: false,
        });

        let matchers = entry.events.iter().enumerate().map(|(i, event)| {
            let alike = |events: &[Arc<Event>]| -> Vec<Rival> {
                let alike = events.iter().filter(|other| other.topic0 == event.topic0);
                alike.map(|other| Rival { emitter: any_child, event: other.clone() }).collect()
            };
            let declared = self.offers.get(&event.topic0).into_iter().flatten().map(|(_, offer)| offer.clone());
            let rivals = declared.chain(alike(&entry.events[..i])).collect();
            let later = alike(&entry.events[i + 1..]).iter().map(|rival| rival.emitter).collect();
            (Matcher { event: event.clone(), source: Source::Children(children.clone()), rivals }, later)
        });
        let matchers = matchers.collect();
        self.add_tables(&template.name, matchers, template.filter.is_some())
    }

    fn rule(&self, factory: &Factory) -> Result<Rule> {
        let manifest = self.manifest;
        let watched = || self.matchers[&prefix(&factory.watch)].iter().map(|(matcher, _)| matcher);
        let matcher = match watched().filter(|m| is_called(&m.event, &factory.event)).collect::<Vec<_>>()[..] {
            [matcher] => matcher.clone(),
            ref found => {
                let problem = if found.is_empty() { "is not a decoded event of" } else { "is overloaded in" };
                let known = watched().map(|matcher| matcher.event.signature()).collect::<Vec<_>>().join(", ");
                let problem = format!("{problem} {:?}", factory.watch.get_ref());
                return Err(manifest.error(&factory.event, problem, format!("Use one of: {known}.")));
            }
        };
        let holds_children = |param: &crate::Param| match &param.ty {
            DynSolType::Array(item) | DynSolType::FixedArray(item, _) => {
                **item == DynSolType::Address && !param.indexed
            }
            ty => *ty == DynSolType::Address,
        };
        let mut params = matcher.event.params.iter();
        let Some(param) = params.position(|p| p.name == *factory.child_param.get_ref() && holds_children(p)) else {
            let remedy = format!("Name an address or address[] parameter of {}.", matcher.event.declaration());
            return Err(manifest.error(&factory.child_param, "cannot announce a child", remedy));
        };
        Ok(Rule { matcher, param, start: manifest.block(factory.start.as_ref())? })
    }

    fn entry(&mut self, name: &Spanned<String>, path: &Spanned<String>, selected: &[Spanned<String>]) -> Result<Entry> {
        let manifest = self.manifest;
        let prefix = prefix(name);
        if prefix.is_empty() || !prefix.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return Err(manifest.error(name, "cannot name a table", "Use letters, digits, _ and -."));
        }
        if format!("{prefix}__").starts_with("offchain__") {
            return Err(manifest.error(name, "is reserved", "Choose another name."));
        }
        if !self.abis.contains_key(path.get_ref()) {
            let file = abi_file(self.package, manifest, path)?;
            self.abis.insert(path.get_ref().clone(), abi::events(&file)?.into_iter().map(Arc::new).collect());
        }
        let all = &self.abis[path.get_ref()];
        if all.is_empty() && !manifest.sources.extract.top_level_calls {
            let remedy = "For a proxy, use the ABI of its implementation. Anonymous events cannot be indexed.";
            return Err(manifest.error(path, "has no events", remedy));
        }
        if let Some(unknown) = selected.iter().find(|name| !all.iter().any(|event| is_called(event, name))) {
            let known = all.iter().map(|event| event.name.as_str()).collect::<Vec<_>>().join(", ");
            let problem = format!("is not an event of {}", path.get_ref());
            return Err(manifest.error(unknown, problem, format!("Its events are: {known}.")));
        }
        let wanted = |event: &&Arc<Event>| selected.is_empty() || selected.iter().any(|name| is_called(event, name));
        Ok(Entry { prefix, events: all.iter().filter(wanted).cloned().collect() })
    }

    fn add_tables(&mut self, name: &Spanned<String>, matchers: Matchers, by_topic: bool) -> Result<()> {
        if self.tables.len() + matchers.len() > MAX_TABLES {
            let remedy = "Select fewer events, give contracts of one kind the same alias, or split the nest.";
            return Err(self.manifest.error(name, format!("takes the nest past {MAX_TABLES} tables"), remedy));
        }
        let (chain_id, timestamps) = (self.manifest.chain_id, self.manifest.timestamps);
        let feed = |recipe| Feed::new(chain_id, timestamps, recipe);
        let suffixes: Vec<_> = matchers.iter().map(|(matcher, _)| snake(&matcher.event.name)).collect();
        for ((matcher, later), suffix) in matchers.iter().zip(&suffixes) {
            let mut table = format!("{}__{suffix}", prefix(name));
            if suffixes.iter().filter(|other| *other == suffix).count() > 1 {
                table = format!("{table}_{}", hex::encode(&matcher.event.topic0[..2]));
            }
            self.tables.push(Table {
                name: self.names.take(&table),
                comment: format!("event {}", matcher.event.declaration()),
                feed: if self.manifest.sources.extract.tx_from {
                    Feed::with_senders(chain_id, timestamps, matcher.clone())
                } else {
                    feed(Recipe::Decoded(matcher.clone()))
                },
                undecoded: Some(feed(Recipe::Undecoded { matcher: matcher.clone(), later: later.clone() })),
                by_topic,
            });
        }
        self.matchers.insert(prefix(name), matchers);
        Ok(())
    }
}

pub(crate) fn abi_file(package: &Package, manifest: &Manifest, path: &Spanned<String>) -> Result<Text> {
    let missing = || manifest.error(path, "is not a file of the nest", "Add the ABI file, or correct the path.");
    package.text(path.get_ref())?.ok_or_else(missing)
}

pub(crate) fn prefix(name: &Spanned<String>) -> String {
    name.get_ref().to_ascii_lowercase()
}

fn same(a: &Spanned<String>, b: &Spanned<String>) -> bool {
    a.get_ref().eq_ignore_ascii_case(b.get_ref())
}

/// An event answers to its name and to its signature.
fn is_called(event: &Event, name: &Spanned<String>) -> bool {
    let name = name.get_ref();
    event.name == *name || (name.contains('(') && event.signature() == name.replace(' ', ""))
}
