//! Seals the tip's confirmed rows. An upload runs beside the tip, which goes on following while the
//! rows stay hot. Nothing can change them meanwhile, since they are confirmed and all stored.

use nuthatch_lake::Job;

use super::tip::Tip;
use crate::{Change, Stop, archive};

/// Seals that wait for their files to reach the object store.
pub(super) struct Upload {
    seals: Vec<Change>,
    job: Job<()>,
    failures: u32,
    pub trouble: Option<String>,
}

impl Upload {
    /// With no upload, it never ends.
    pub async fn outcome(upload: &mut Option<Self>) -> nuthatch_lake::Result<()> {
        match upload {
            Some(upload) => (&mut upload.job).await,
            None => std::future::pending().await,
        }
    }
}

impl Tip<'_> {
    /// Commits the position, with the seals that need no upload, and starts on the first that do.
    pub(super) async fn seal(&mut self) -> Result<(), Stop> {
        while self.upload.is_none() {
            let seals = self.lane.ledger.prepare_seals(self.position.confirmed).await?;
            if let Some(job) = archive::upload(&seals, archive::backoff(0)) {
                self.upload = Some(Upload { seals, job, failures: 0, trouble: None });
                break;
            }
            self.lane.ledger.forget_sealed(&seals);
            self.commit(seals).await?;
            if self.lane.ledger.next_cut().is_none_or(|cut| cut > self.position.confirmed) {
                return Ok(());
            }
        }
        self.commit(Vec::new()).await
    }

    pub(super) async fn uploaded(&mut self, outcome: nuthatch_lake::Result<()>) -> Result<(), Stop> {
        let Upload { seals, failures, trouble, .. } = self.upload.take().expect("an upload has ended");
        if self.position.last_error == trouble {
            self.position.last_error = outcome.as_ref().err().map(archive::upload_failure);
        }
        match outcome {
            Ok(()) => {
                self.lane.ledger.forget_sealed(&seals);
                self.commit(seals).await?;
            }
            Err(cause) => {
                let (failures, trouble) = (failures + 1, Some(archive::upload_failure(&cause)));
                let job = archive::upload(&seals, archive::backoff(failures)).expect("they needed one before");
                self.upload = Some(Upload { seals, job, failures, trouble });
            }
        }
        self.seal().await
    }
}
