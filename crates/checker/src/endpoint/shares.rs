//! Divides a sweep's tracks among workers. Only the first knows the server's answers, and the others
//! send it the last hidden states of their tracks.

use anyhow::Result;
use tpgate_base::ids::{Site, TokenId};

use super::{
    Endpoint,
    sweep::{CHUNK_ROWS, Stream, Track, Variant},
};

/// A track's tokens, variants and branches.
type Assigned = (Vec<TokenId>, Vec<Variant>, Vec<Site>);
/// Each stream of a finished track.
type Finished = Vec<(Variant, Vec<f32>)>;

impl Endpoint<'_> {
    /// A wrong copy of the weights on one worker would change the verdict.
    pub fn ensure_same_checkpoint(&self) -> Result<()> {
        match self.workers.world {
            1 => Ok(()),
            _ => self.workers.ensure_same("their checkpoints", &self.identity(0)?),
        }
    }

    /// Runs the tracks that the first worker assigns, until there are no more.
    pub fn help(&self) -> Result<()> {
        while let Some(assigned) = self.workers.assigned::<Vec<Assigned>>()? {
            let track = |(tokens, variants, branches): Assigned| {
                let mut track = Track::of(&tokens, variants);
                track.branches = branches;
                track
            };
            let mut tracks = Vec::from_iter(assigned.into_iter().map(track));
            self.run_tracks(&mut Vec::from_iter(&mut tracks), &|_| ())?;
            let read = |it: &Stream| Ok((it.variant, it.read(self.kernels)?));
            let finished = tracks.iter().map(|it| it.streams.iter().map(read).collect());
            self.workers.gather("tracks", finished.collect::<Result<Vec<Finished>>>()?)?;
        }
        Ok(())
    }

    /// `progress` is given the index of each block.
    pub(super) fn run_on_workers(
        &self,
        tracks: &mut [Track],
        progress: &dyn Fn(usize),
    ) -> Result<()> {
        let owners = self.workers.share(&Vec::from_iter(tracks.iter().map(|it| self.cost(it))));
        let mut shares = Vec::from_iter((0..self.workers.world).map(|_| Vec::new()));
        tracks.iter_mut().zip(owners).for_each(|(it, owner)| shares[owner].push(it));
        let assigned = |it: &&mut Track| {
            (
                it.tokens.clone(),
                it.streams.iter().map(|it| it.variant).collect(),
                it.branches.clone(),
            )
        };
        self.workers.assign(|rank| shares[rank].iter().map(assigned).collect::<Vec<Assigned>>())?;
        self.run_tracks(&mut shares[0], progress)?;
        let (all, width) = (
            self.workers.gather("tracks", Vec::<Finished>::new())?,
            self.checkpoint.config.hidden_size,
        );
        let stream = |(variant, rows): (Variant, Vec<f32>)| {
            let upload = |it: &[f32]| self.kernels.tensor(it.len() / width, width, it.to_vec());
            Ok(Stream {
                variant,
                chunks: rows.chunks(CHUNK_ROWS * width).map(upload).collect::<Result<_>>()?,
            })
        };
        for (track, finished) in
            shares.into_iter().zip(all).flat_map(|(own, all)| own.into_iter().zip(all))
        {
            track.streams = finished.into_iter().map(stream).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// A branch begins halfway, on average.
    fn cost(&self, track: &Track) -> usize {
        self.rows(track) + track.tokens.len() * track.streams.len()
    }
}
