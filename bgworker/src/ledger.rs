//! The unsealed rows of a group of feeds, and the changes that bring the store in line with them.

mod book;

use std::sync::Arc;

use futures_util::future::try_join_all;
use nuthatch_model::{Block, FeedId, Rows};
use nuthatch_nest::Recipe;

pub(crate) use book::Book;
pub use book::Extent;

use crate::{Change, Stop, Store};

pub(crate) struct Ledger {
    pub books: Vec<Book>,
    pub store: Store,
    /// The most bytes of rows to handle in one step.
    pub budget: u64,
}

impl Ledger {
    pub fn ids(&self) -> Vec<FeedId> {
        self.books.iter().map(|book| book.feed.id).collect()
    }

    /// Takes all rows up to `through`, given for each book by its position in the ledger.
    pub fn append(&mut self, rows: Vec<(usize, Rows)>, through: Block) {
        for (book, rows) in rows {
            self.books[book].append(rows);
        }
        self.books.iter_mut().for_each(|book| book.position = book.position.max(through));
    }

    pub fn is_heavy(&self) -> bool {
        self.books.iter().map(Book::unsaved_weight).sum::<u64>() > self.budget
    }

    /// The lowest block that must be final before something can be sealed.
    pub fn next_cut(&self) -> Option<Block> {
        self.books.iter().filter_map(Book::next_cut).min()
    }

    /// Seals some of what is cut at or below `through`. An empty result means that it is all done.
    pub async fn seal(&mut self, through: Block) -> Result<Vec<Change>, Stop> {
        let seals = self.prepare_seals(through).await?;
        self.forget_sealed(&seals);
        Ok(seals)
    }

    /// As [`Ledger::seal`], but the rows stay in their books until [`Ledger::forget_sealed`].
    pub async fn prepare_seals(&self, through: Block) -> Result<Vec<Change>, Stop> {
        let mut room = self.budget;
        let seals = self.books.iter().flat_map(|book| book.sealable(through, &mut room));
        let seals: Vec<_> = seals.map(|seal| seal.write(&self.store)).collect();
        Ok(try_join_all(seals).await?.into_iter().flatten().collect())
    }

    pub fn forget_sealed(&mut self, seals: &[Change]) {
        for seal in seals {
            if let Change::Seal { feed, cut, .. } = seal {
                self.books.iter_mut().filter(|book| book.feed.id == *feed).for_each(|book| book.forget(*cut));
            }
        }
    }

    /// Writes as hot batches the rows that are only in memory, for the books that `due` picks.
    ///
    /// Children go with any of them: a child's rows must never be stored without the child.
    pub async fn flush(&mut self, due: impl Fn(&Book) -> bool) -> Result<Vec<Change>, Stop> {
        let is_due = |book: &Book| due(book) || matches!(book.feed.recipe, Recipe::Children(_));
        let mut room = self.budget;
        let writes = self.books.iter_mut().filter(|book| is_due(book)).flat_map(|book| book.take_unsaved(&mut room));
        let writes: Vec<_> = writes.map(|write| write.write(&self.store)).collect();
        Ok(try_join_all(writes).await?.into_iter().flatten().collect())
    }

    /// Forgets every row above the block that `keep` gives for its book.
    pub async fn roll_back(&mut self, keep: impl Fn(&Book) -> Block) -> Result<Vec<Change>, Stop> {
        let mut changes = Vec::new();
        for book in &mut self.books {
            changes.extend(book.roll_back(keep(book), &self.store).await?);
        }
        Ok(changes)
    }

    pub fn feeds(&self) -> Vec<(Arc<nuthatch_nest::Feed>, Block)> {
        self.books.iter().map(|book| (book.feed.clone(), book.position + 1)).collect()
    }
}
