//! Sends a record to each output whose expression is true.

use weir_model::{
    catalog::{FieldUse, MAIN, REJECTED, Settings, settings::expression},
    expression::Expression,
    reader::{Field, Fields},
};

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, FIRST_ROUTE, Input, Kind, Manual, Operator, Out},
    transforms::expression::holds,
};

pub const KIND: Kind = Kind::new("route", "Sends a record to each output whose CEL expression is true", read)
    .with_expression_tables()
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Sends a record to every named [output](../pipelines.md#outputs) whose \
        [expression](../expressions.md) is true. Each route needs a stream that takes it. A record that \
        matches no route goes to the output `main`, and is dropped unless a stream takes that.",
    example: "routes: {hot: \"temperature > 60\", frozen: \"temperature < 0\"}",
    settings: &[("routes", "A mapping from each output's name to its condition.")],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub routes: Vec<(String, Expression)>,
}

fn read(fields: &Fields) -> Option<Config> {
    let route = |name: &str, field: &Field| match name {
        MAIN | REJECTED | "" => field.fail(format!("a route cannot be called `{name}`"), "rename it"),
        _ => expression(field),
    };
    let routes = fields.require("routes", "{hot: \"temperature > 80\"}")?.named_table(route)?;
    Some(Config::of(Route { routes: routes.into_iter().collect() }))
}

impl Settings for Route {
    fn fields(&self) -> FieldUse {
        FieldUse::passing()
    }

    fn expressions(&self) -> Vec<(String, &Expression)> {
        self.routes.iter().map(|(name, rule)| (format!("routes.{name}"), rule)).collect()
    }

    fn routes(&self) -> Vec<&str> {
        self.routes.iter().map(|(name, _)| name.as_str()).collect()
    }
}

impl Build for Route {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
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
            out.pass();
        }
        ports.into_iter().for_each(|port| out.push_to(port, (*record).clone()));
        Ok(())
    }
}
