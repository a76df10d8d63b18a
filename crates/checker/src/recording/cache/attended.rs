//! Attends to the engine's keys and values, for rows that may come from several requests.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
};

use anyhow::Result;
use tpgate_base::ids::Site;
use tpgate_kernels::{Kernels, KvCache, Tensor};
use tpgate_model::Attention;

use super::stored;
use crate::{
    recording::{
        Auditor,
        pass::{chunks, end_to_end},
    },
    reference::{blocks::EngineCache, unrounded::Unrounded},
};

/// One cache serves all the requests. It keeps the rows that they share, and gets each one's own rows
/// when its turn comes.
pub struct Attended<'a> {
    auditor: &'a Auditor<'a>,
    site: Site,
    attention: &'a Attention,
    cache: RefCell<KvCache>,
    shared: usize,
    /// Each request's keys and values after the shared ones, if it has any.
    tails: Vec<Option<[Tensor; 2]>>,
    in_cache: Cell<Option<usize>>,
    /// The request and the positions of each run of query rows.
    pub queries: Vec<(usize, Range<usize>)>,
}

impl<'a> Attended<'a> {
    pub fn new(auditor: &'a Auditor, site: Site, attention: &'a Attention, cache: KvCache) -> Self {
        let (shared, (tails, in_cache, queries)) = (cache.rows(), Default::default());
        Self { auditor, site, attention, cache: cache.into(), shared, tails, in_cache, queries }
    }

    fn read(&self, rows: &[usize]) -> Result<[Tensor; 2]> {
        let stored = stored::cached(self.auditor, self.site, rows)?;
        self.attention.expand(&Unrounded(self.auditor.k), stored)
    }

    /// `requests` has the recording's rows that each attends to. The first `shared` are the same for all.
    pub fn prepare(&mut self, requests: &[&[usize]], shared: usize) -> Result<()> {
        for some in chunks(self.shared..shared) {
            let [keys, values] = self.read(&requests[0][some.clone()])?;
            self.auditor.k.store(self.cache.get_mut(), some.start, &keys, &values)?;
            self.shared = some.end;
        }
        let tail =
            |rows: &&[usize]| (rows.len() > shared).then(|| self.read(&rows[shared..])).transpose();
        self.tails = requests.iter().map(tail).collect::<Result<_>>()?;
        if self.tails.iter().any(Option::is_some) {
            self.shared = shared;
        }
        Ok(())
    }

    /// The cache with the shared rows alone.
    pub fn into_shared(self) -> KvCache {
        let mut cache = self.cache.into_inner();
        cache.truncate(self.shared);
        cache
    }
}

impl EngineCache for Attended<'_> {
    fn attend(&self, k: &dyn Kernels, attention: &Attention, q: &Tensor) -> Result<Tensor> {
        let (cache, mut all) = (&mut *self.cache.borrow_mut(), Vec::new());
        let places = end_to_end(self.queries.iter().map(|it| it.1.len()));
        for ((request, positions), rows) in self.queries.iter().zip(places) {
            if let Some([keys, values]) = &self.tails[*request]
                && self.in_cache.replace(Some(*request)) != Some(*request)
            {
                cache.truncate(self.shared);
                self.auditor.k.store(cache, self.shared, keys, values)?;
            }
            let own = k.take_rows(q, rows)?;
            all.push(attention.heads(k, &own, cache, positions.start)?);
        }
        k.stack(&all)
    }
}
