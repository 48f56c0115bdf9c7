//! Which logs a group of feeds needs, and which feeds each log goes to.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use alloy_primitives::{Address, B256};
use foldhash::HashMap;
use nuthatch_decode::{Decoded, Misfit, RowBuilder};
use nuthatch_model::{Block, Checkpoint, FeedId, Log, Rows, Timestamps};
use nuthatch_nest::{Feed, Matcher, Recipe, Source};
use nuthatch_rpc::Filter;

use super::{Bodies, CHILD_BYTES, Children, Window};
use crate::{Result, Stop, panic_text};

/// With more children than this, their logs are fetched by topic and filtered here.
const MAX_LISTED_CHILDREN: usize = 500;

/// The children of every template on a chain. Only the lane that has a children feed changes it.
pub(crate) struct Templates {
    children: HashMap<FeedId, RwLock<Children>>,
    /// The children feeds whose logs are to be fetched by topic however few they are.
    by_topic: HashSet<FeedId>,
    budget_bytes: u64,
}

impl Templates {
    pub fn new(
        children: impl IntoIterator<Item = (FeedId, Children)>,
        by_topic: impl IntoIterator<Item = FeedId>,
        budget_bytes: u64,
    ) -> Self {
        let children = children.into_iter().map(|(feed, children)| (feed, RwLock::new(children))).collect();
        Self { children, by_topic: by_topic.into_iter().collect(), budget_bytes }
    }

    pub fn roll_back(&self, feed: FeedId, keep: Block) {
        if self.children.contains_key(&feed) {
            self.write(feed).roll_back(keep);
        }
    }

    /// How many children each of the children feeds among `feeds` has.
    pub fn counts(&self, feeds: &[FeedId]) -> Vec<usize> {
        feeds.iter().filter(|feed| self.children.contains_key(feed)).map(|&feed| self.read(feed).count()).collect()
    }

    fn read(&self, feed: FeedId) -> RwLockReadGuard<'_, Children> {
        self.children[&feed].read().expect("no holder panics")
    }

    fn write(&self, feed: FeedId) -> RwLockWriteGuard<'_, Children> {
        self.children[&feed].write().expect("no holder panics")
    }

    /// Stops the largest template when all of them together outgrow the budget.
    fn check_budget(&self) -> Result<(), Stop> {
        let counts = || self.children.keys().map(|&feed| (self.read(feed).count() as u64, feed));
        match counts().max() {
            Some((count, feed)) if counts().map(|(count, _)| count).sum::<u64>() * CHILD_BYTES > self.budget_bytes => {
                let megabytes = self.budget_bytes >> 20;
                let cause = format!(
                    "a factory has {count} children, which takes the chain past the {megabytes} MB that nuthatch.cursor_memory leaves for them"
                );
                Err(Stop::Quarantine { feed, cause })
            }
            _ => Ok(()),
        }
    }
}

/// For each template, how many of its children a window has the logs of.
#[derive(Clone)]
pub(super) struct Coverage(Vec<usize>);

const ALL: usize = usize::MAX;

/// A child, and the log that announced it first.
pub(super) struct Found {
    feed: usize,
    child: Address,
    pub log: Log,
}

/// One matcher, and the feeds that take what it matches. A log is decoded once for all of them.
struct Target {
    matcher: Matcher,
    feeds: Vec<usize>,
    /// The first block that any of them wants.
    from: Block,
}

/// The targets that read one children feed.
struct Template {
    children: Arc<Feed>,
    level: usize,
    targets: Vec<usize>,
}

pub(super) struct Routes {
    feeds: Vec<(Arc<Feed>, Block)>,
    targets: Vec<Target>,
    /// Each target that reads a contract's event, from a block on.
    contracts: HashMap<(Address, B256), Vec<(usize, Block)>>,
    templates: Vec<Template>,
    /// Each target that reads an event of children, and its template.
    topics: HashMap<B256, Vec<(usize, usize)>>,
    shared: Arc<Templates>,
}

impl Routes {
    pub fn new(feeds: Vec<(Arc<Feed>, Block)>, shared: Arc<Templates>) -> Self {
        let mut targets = indexmap::IndexMap::new();
        // The inputs of a derived feed are among the feeds themselves.
        for (i, (feed, from)) in
            feeds.iter().enumerate().filter(|(_, (feed, _))| !matches!(feed.recipe, Recipe::Derived(_)))
        {
            for matcher in feed.matchers() {
                let new = || Target { matcher: matcher.clone(), feeds: Vec::new(), from: Block::MAX };
                let target = targets.entry(matcher.identity()).or_insert_with(new);
                target.from = target.from.min(feed.start().max(*from));
                target.feeds.extend((target.feeds.last() != Some(&i)).then_some(i));
            }
        }
        let targets: Vec<Target> = targets.into_values().collect();
        let (mut contracts, mut topics) =
            (HashMap::<_, Vec<(usize, Block)>>::default(), HashMap::<_, Vec<_>>::default());
        let mut templates = indexmap::IndexMap::new();
        for (i, Target { matcher, from, .. }) in targets.iter().enumerate() {
            match &matcher.source {
                Source::Contracts(emitters) => {
                    for emitter in emitters {
                        let routes =
                            contracts.entry((emitter.address.unwrap_or_default(), matcher.event.topic0)).or_default();
                        let earlier = routes.pop_if(|(target, _)| *target == i).map_or(Block::MAX, |(_, start)| start);
                        routes.push((i, emitter.start.max(*from).min(earlier)));
                    }
                }
                Source::Children(children) => {
                    let entry = templates.entry(children.id);
                    topics.entry(matcher.event.topic0).or_default().push((i, entry.index()));
                    let new = || Template { children: children.clone(), level: children.depth(), targets: Vec::new() };
                    entry.or_insert_with(new).targets.push(i);
                }
            }
        }
        Self { feeds, targets, contracts, templates: templates.into_values().collect(), topics, shared }
    }

    /// How many rounds of discovery a window needs.
    pub fn levels(&self) -> usize {
        let children = self.feeds.iter().filter(|(feed, _)| matches!(feed.recipe, Recipe::Children(_)));
        children.map(|(feed, _)| feed.depth() + 1).max().unwrap_or(0)
    }

    pub fn nothing_covered(&self) -> Coverage {
        Coverage(vec![0; self.templates.len()])
    }

    /// What to ask for at a stage, beyond `coverage`, which is brought up to date. Stage 0 asks for
    /// all that is known, and each later one for the children that a level of discovery has added.
    pub fn filters(
        &self,
        stage: usize,
        blocks: &RangeInclusive<Block>,
        coverage: &mut Coverage,
        needs_address: bool,
    ) -> Vec<Filter> {
        let to = *blocks.end();
        let (mut addresses, mut listed, mut unlisted) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for ((address, topic), _) in
            self.contracts.iter().filter(|(_, routes)| stage == 0 && routes.iter().any(|route| route.1 <= to))
        {
            addresses.push(*address);
            listed.insert(*topic);
        }
        for (template, covered) in self.templates.iter().zip(&mut coverage.0) {
            let targets =
                template.targets.iter().map(|&target| &self.targets[target]).filter(|target| target.from <= to);
            let topics: Vec<_> = targets.map(|target| target.matcher.event.topic0).collect();
            if *covered == ALL || topics.is_empty() || (stage > 0 && template.level != stage - 1) {
                continue;
            }
            let children = self.shared.read(template.children.id);
            let is_many = children.after(0, to).nth(MAX_LISTED_CHILDREN).is_some();
            if !needs_address && (is_many || self.shared.by_topic.contains(&template.children.id)) {
                // This is a request of its own anyway. Left to its later stage, it gets windows of
                // its own size too, and a quiet factory is not asked for in windows sized for swaps.
                if stage == 0 && template.level < self.levels() {
                    continue;
                }
                unlisted.extend(topics);
                *covered = ALL;
            } else {
                let before = addresses.len();
                addresses.extend(children.after(*covered, to));
                listed.extend(topics.into_iter().filter(|_| addresses.len() > before));
                *covered = children.count();
            }
        }
        addresses.sort_unstable();
        addresses.dedup();
        let listed: Arc<[B256]> = listed.difference(&unlisted).copied().collect();
        let unlisted: Vec<B256> = unlisted.into_iter().collect();
        let by_address = (!listed.is_empty()).then(|| Filter { addresses: Some(addresses.into()), topics: listed });
        by_address
            .into_iter()
            .chain(unlisted.chunks(1000).map(|topics| Filter { addresses: None, topics: topics.into() }))
            .collect()
    }

    /// Finds the children that a window announces at one level. Windows must come in order.
    pub fn discover(&self, level: usize, window: &mut Window) -> Result<()> {
        let is_here = |&feed: &usize| {
            matches!(self.feeds[feed].0.recipe, Recipe::Children(_)) && self.feeds[feed].0.depth() == level
        };
        let announcers: Vec<Vec<usize>> =
            self.targets.iter().map(|target| target.feeds.iter().copied().filter(is_here).collect()).collect();
        let mut announced = Vec::new();
        let mut decoded = Decoded::default();
        for (target, logs) in self.offer(&window.logs, |target| !announcers[target].is_empty()) {
            let identity = self.targets[target].matcher.identity();
            for &feed in &announcers[target] {
                let Recipe::Children(rules) = &self.feeds[feed].0.recipe else { continue };
                for rule in rules.iter().filter(|rule| rule.matcher.identity() == identity) {
                    for &log in logs.iter().filter(|log| log.block >= rule.start.max(self.feeds[feed].1)) {
                        if take(&rule.matcher, log, &mut decoded) == Some(Ok(())) {
                            let children = decoded.addresses(rule.param).into_iter().filter(|child| !child.is_zero());
                            announced.extend(children.map(|child| (feed, log, child)));
                        }
                    }
                }
            }
        }
        announced.sort_unstable();
        let mut seen = HashSet::new();
        for (feed, log, child) in announced {
            // The window may be read a second time, so only earlier blocks count as known.
            let mut children = self.shared.write(self.feeds[feed].0.id);
            if !children.has(child, window.blocks.start() - 1) && seen.insert((feed, child)) {
                children.insert(child, log.block);
                window.found.push(Found { feed, child, log: Log { body: Default::default(), topic_count: 0, ..*log } });
            }
        }
        Ok(if seen.is_empty() { Ok(()) } else { self.shared.check_budget() }?)
    }

    /// The blocks that hold a row which needs a timestamp and has none.
    pub fn undated(&self, window: &Window) -> Vec<Checkpoint> {
        let mut undated = BTreeMap::new();
        let needs = |feed: usize, log: &Log| {
            log.timestamp.is_none()
                && self.feeds[feed].0.timestamps == Timestamps::Always
                && log.block >= self.feeds[feed].1
        };
        undated.extend(
            window
                .found
                .iter()
                .filter(|found| needs(found.feed, &found.log))
                .map(|found| (found.log.block, found.log.block_hash)),
        );
        if window.logs.iter().any(|log| log.timestamp.is_none()) {
            undated.extend(self.blocks_with_rows(window, needs));
        }
        undated.into_iter().map(|(number, hash)| Checkpoint { number, hash }).collect()
    }

    /// The blocks in which an event table gets a row that is `wanted`, given the feed and the log.
    pub fn blocks_with_rows(&self, window: &Window, wanted: impl Fn(usize, &Log) -> bool) -> BTreeMap<Block, B256> {
        let (mut blocks, mut decoded) = (BTreeMap::new(), Decoded::default());
        for (target, logs) in self.offer(&window.logs, |_| true) {
            let Target { matcher, feeds, .. } = &self.targets[target];
            let stores = |log: &Log| {
                feeds.iter().any(|&i| {
                    let (feed, from) = &self.feeds[i];
                    matches!(feed.recipe, Recipe::Decoded(_)) && log.block >= *from && wanted(i, log)
                })
            };
            for block in logs.chunk_by(|a, b| a.block == b.block) {
                if !blocks.contains_key(&block[0].block)
                    && block.iter().any(|log| stores(log) && take(matcher, log, &mut decoded) == Some(Ok(())))
                {
                    blocks.insert(block[0].block, block[0].block_hash);
                }
            }
        }
        blocks
    }

    pub fn decode(
        &self,
        window: &Window,
        timestamps: &std::collections::HashMap<Block, i64>,
        bodies: &Bodies,
    ) -> Result<Vec<(usize, Rows)>> {
        let timestamp = |log: &Log| if log.timestamp.is_none() { timestamps.get(&log.block).copied() } else { None };
        let mut rows = Vec::new();
        for (target, logs) in self.offer(&window.logs, |_| true) {
            let target = &self.targets[target];
            let decoded = catch_unwind(AssertUnwindSafe(|| self.decode_target(target, &logs, timestamp, bodies)));
            let feed = self.feeds[target.feeds[0]].0.id;
            rows.extend(decoded.map_err(|panic| Stop::Quarantine { feed, cause: panic_text(&*panic) })?);
        }
        for found in window.found.chunk_by(|a, b| a.feed == b.feed) {
            let mut builder = RowBuilder::new(&self.feeds[found[0].feed].0, found.len());
            found.iter().for_each(|found| builder.push_child(&found.log, timestamp(&found.log), found.child));
            rows.extend(builder.finish().map(|built| (found[0].feed, built)));
        }
        Ok(rows)
    }

    fn decode_target(
        &self,
        target: &Target,
        logs: &[&Log],
        timestamp: impl Fn(&Log) -> Option<i64>,
        bodies: &Bodies,
    ) -> Vec<(usize, Rows)> {
        let mut outputs: Vec<(usize, Option<RowBuilder<'_>>)> = target.feeds.iter().map(|&feed| (feed, None)).collect();
        let mut decoded = Decoded::default();
        for &log in logs {
            let Some(outcome) = take(&target.matcher, log, &mut decoded) else { continue };
            for (feed, builder) in &mut outputs {
                let (feed, from) = &self.feeds[*feed];
                match (&feed.recipe, &outcome) {
                    _ if log.block < *from => {}
                    (Recipe::Decoded(_), Ok(())) => {
                        let builder = builder.get_or_insert_with(|| RowBuilder::new(feed, logs.len()));
                        builder.push_event(log, timestamp(log), &decoded);
                        if feed.has_senders {
                            builder.push_sender(bodies.sender(log));
                        }
                    }
                    (Recipe::Undecoded { later, .. }, Err(misfit))
                        if !later.iter().any(|next| next.emits(log.address, log.block)) =>
                    {
                        builder.get_or_insert_with(|| RowBuilder::new(feed, 0)).push_undecoded(log, misfit);
                    }
                    _ => {}
                }
            }
        }
        outputs.into_iter().filter_map(|(feed, builder)| Some((feed, builder?.finish()?))).collect()
    }

    /// The logs of each `wanted` target's source, in order.
    fn offer<'l>(
        &self,
        logs: &'l [Log],
        wanted: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = (usize, Vec<&'l Log>)> {
        let children: Vec<_> = self.templates.iter().map(|template| self.shared.read(template.children.id)).collect();
        let mut offered = vec![Vec::new(); self.targets.len()];
        // A busy contract's logs come in long runs, which are looked up once.
        for run in logs.chunk_by(|a, b| a.address == b.address && a.topics().first() == b.topics().first()) {
            let (address, Some(topic)) = (run[0].address, run[0].topic0()) else { continue };
            for &(target, start) in self.contracts.get(&(address, topic)).into_iter().flatten() {
                if wanted(target) {
                    offered[target].extend(run.iter().filter(|log| log.block >= start));
                }
            }
            for &(target, template) in self.topics.get(&topic).into_iter().flatten() {
                if wanted(target) {
                    offered[target].extend(run.iter().filter(|log| children[template].has(address, log.block)));
                }
            }
        }
        offered.into_iter().enumerate().filter(|(_, logs)| !logs.is_empty())
    }
}

/// Decodes a log of a matcher's source, unless a rival has it.
fn take<'l>(matcher: &Matcher, log: &'l Log, decoded: &mut Decoded<'l>) -> Option<Result<(), Misfit>> {
    let mut rivals = matcher.rivals.iter().filter(|rival| rival.emitter.emits(log.address, log.block));
    (!rivals.any(|rival| decoded.decode(&rival.event, log).is_ok())).then(|| decoded.decode(&matcher.event, log))
}
