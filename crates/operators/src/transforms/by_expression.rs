//! `filter`, `map` and `route`.

use weir_model::catalog::{Filter, Map, Route};
use weir_record::{RecordBuilder, formats::lines::LONGEST_ROW};

use super::expression::{self, evaluate, holds};
use crate::api::{FIRST_ROUTE, Input, Operator, Out};

impl Operator for Filter {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        if holds(&self.0, record)? {
            out.push((*record).clone());
        }
        Ok(())
    }
}

impl Operator for Map {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let set = |built: &mut RecordBuilder, (name, rule): &(String, _)| {
            let pushed = evaluate(rule, record).and_then(|value| expression::push(built, name, &value));
            pushed.map_err(|cause| format!("cannot set `{name}`: {cause}"))
        };
        let mut built = RecordBuilder::new(record.0.len() + 32 * self.set.len());
        for field in record.raw_fields() {
            match self.set.iter().find(|(name, _)| field.is(name)) {
                Some(replacement) => set(&mut built, replacement)?,
                None if field.is_among(&self.drop) => {}
                None if self.keep.is_empty() || field.is_among(&self.keep) => built.copy(field),
                None => {}
            }
        }
        let mut new = self.set.iter().filter(|(name, _)| record.raw(name).is_none());
        new.try_for_each(|addition| set(&mut built, addition))?;
        match built.finish() {
            built if built.0.len() > 2 * LONGEST_ROW => {
                return Err("the result is larger than 2 MiB".to_owned());
            }
            built => out.push(built),
        }
        Ok(())
    }
}

impl Operator for Route {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let mut ports = Vec::new();
        for (index, (name, rule)) in self.routes.iter().enumerate() {
            if holds(rule, record).map_err(|cause| format!("route `{name}`: {cause}"))? {
                ports.push(FIRST_ROUTE + index);
            }
        }
        if ports.is_empty() {
            out.push((*record).clone());
        }
        ports.into_iter().for_each(|port| out.push_to(port, (*record).clone()));
        Ok(())
    }
}
