//! Many small questions, in concurrent batches of the size that each endpoint takes.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use nuthatch_model::Block;

use crate::cap::Evidence;
use crate::endpoint::Endpoint;
use crate::pool::Attempts;
use crate::refusal::{Kind, Refusal};
use crate::wire::Outcome;
use crate::{Client, Priority, Result};

/// The outcome of each question in order, or the refusal of them all.
pub(crate) type Outcomes<A> = Outcome<Vec<Outcome<A>>>;

pub(crate) trait Question: Clone + Send + Sync + 'static {
    type Answer: Send + 'static;

    /// The block that an endpoint must have to answer it.
    fn block(&self) -> Block;

    /// No request that it makes has more calls than there are questions.
    fn ask<'a>(
        endpoint: &'a Endpoint,
        questions: &'a [Self],
        priority: Priority,
    ) -> BoxFuture<'a, Outcomes<Self::Answer>>;
}

pub(crate) fn absent(block: Block) -> Refusal {
    Refusal::new(Kind::NotYet, format!("it does not have block {block}"))
}

impl Client {
    /// The answers in any order, from batches of at most `most`. From round `patience` on, a
    /// question about a block that the endpoint does not have is left unanswered.
    pub(crate) async fn ask_all<Q: Question>(
        &self,
        questions: &[Q],
        most: usize,
        patience: u32,
    ) -> Result<Vec<Q::Answer>> {
        let endpoint = self.pool.preferred(questions.first().map_or(0, Q::block));
        let size = endpoint.limits().batch.limit().map_or(most, |limit| most.min(4 * limit as usize));
        let batches: Vec<_> =
            questions.chunks(size).map(|questions| self.batch(patience, questions.to_vec())).collect();
        stream::iter(batches).buffer_unordered(endpoint.pace.concurrency()).try_concat().await
    }

    async fn batch<Q: Question>(&self, patience: u32, mut missing: Vec<Q>) -> Result<Vec<Q::Answer>> {
        let mut answers = Vec::new();
        let mut attempts = Attempts::new(&self.pool, missing[0].block());
        while !missing.is_empty() {
            let endpoint = attempts.next().await?;
            let size = missing.len().min(endpoint.limits().batch.next().try_into().unwrap_or(usize::MAX));
            let outcomes = match Q::ask(endpoint, &missing[..size], self.priority).await {
                Ok(outcomes) => outcomes,
                Err(refusal) => {
                    if !shrink(endpoint, size, &refusal, attempts.round()) {
                        attempts.failed(&refusal);
                    }
                    continue;
                }
            };
            let mut failure = None;
            let asked: Vec<_> = missing.drain(..size).collect();
            let before = missing.len();
            for (question, outcome) in asked.into_iter().zip(outcomes) {
                match outcome {
                    Ok(answer) => answers.push(answer),
                    Err(refusal) if refusal.kind == Kind::NotYet && attempts.round() >= patience => {}
                    Err(refusal) => {
                        missing.push(question);
                        failure = Some(refusal);
                    }
                }
            }
            let progressed = missing.len() - before < size;
            match failure {
                None => endpoint.limits().batch.passed(size as u64),
                Some(refusal) if shrink(endpoint, size, &refusal, 0) || progressed => {}
                Some(refusal) => attempts.failed(&refusal),
            }
            if progressed && let Some(next) = missing.first() {
                attempts = Attempts::new(&self.pool, next.block());
            }
        }
        Ok(answers)
    }
}

/// Lowers the batch size if that may be what was refused, and says whether it did.
fn shrink(endpoint: &Endpoint, size: usize, refusal: &Refusal, round: u32) -> bool {
    let evidence = match refusal.kind {
        Kind::BatchTooLarge if size > 1 => refusal.limit.into(),
        Kind::TooManyResults if size > 2 => Evidence::Plain,
        Kind::Transient | Kind::Unknown | Kind::RangeTooWide if size > 2 && round > 0 => Evidence::Guess,
        _ => return false,
    };
    // Half of three would be one, but a request for logs needs two calls for its witness.
    let evidence = if size == 3 && !matches!(evidence, Evidence::Stated(1)) { Evidence::Stated(2) } else { evidence };
    endpoint.limits().batch.refused(size as u64, evidence);
    true
}
