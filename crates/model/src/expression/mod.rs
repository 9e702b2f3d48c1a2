//! CEL expressions over a record. Each field is a variable, and `record` is a map of them all.

mod arithmetic;
mod budget;
mod growth;
mod names;
mod scalar;
mod time;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
};

pub use cel::Value;
use cel::{
    Context, Env, IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr},
};

pub use scalar::Scalar;

/// This variable serves `has(record.x)`, and fields whose names are not identifiers.
pub const WHOLE_RECORD: &str = "record";
/// This length and the nesting limit bound how deep parsing and evaluation recurse.
const LONGEST_TEXT: usize = 2048;
const DEEPEST_NESTING: u16 = 32;
/// The generated parser has large stack frames.
const PARSER_STACK_BYTES: usize = 64 << 20;

const MOST_REMEMBERED: usize = 8192;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // These fail only for names that are taken, which the tests would show.
    let _ = environment.add_extension(cel::extensions::strings);
    let _ = environment.add_extension(cel::extensions::math);
    Arc::new(environment)
});

static STANDARD_LIBRARY: LazyLock<Context<'static, 'static>> = LazyLock::new(|| {
    let mut library = Context::with_env(ENVIRONMENT.clone());
    arithmetic::declare(&mut library);
    growth::declare(&mut library);
    budget::declare(&mut library);
    time::declare(&mut library);
    library
});

/// Expressions are cached, because parsing is slow and a pipeline is checked again at each step of a move.
static COMPILED: LazyLock<Mutex<HashMap<String, Expression>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Debug)]
pub struct Expression {
    text: String,
    tree: Arc<IdedExpr>,
    scalar: Option<Arc<scalar::Node>>,
    variables: Vec<String>,
    fields: Arc<[String]>,
    paths: Arc<[String]>,
    /// If the expression calls a function that does not exist, this holds its name and a fix.
    unknown_function: Option<(String, String)>,
}

impl PartialEq for Expression {
    fn eq(&self, other: &Expression) -> bool {
        self.text == other.text
    }
}

impl Expression {
    /// The error says what is wrong with the text.
    pub fn compile(text: &str) -> Result<Expression, String> {
        if let Some(known) = COMPILED.lock().ok().and_then(|compiled| compiled.get(text).cloned()) {
            return Ok(known);
        }
        let expression = Expression::parse(text)?;
        if let Ok(mut compiled) = COMPILED.lock() {
            if compiled.len() >= MOST_REMEMBERED {
                compiled.clear();
            }
            compiled.insert(text.to_owned(), expression.clone());
        }
        Ok(expression)
    }

    fn parse(text: &str) -> Result<Expression, String> {
        if text.len() > LONGEST_TEXT {
            return Err(format!("the expression is longer than {LONGEST_TEXT} bytes"));
        }
        let parse = || {
            let parsed = ENVIRONMENT.parser().max_recursion_depth(DEEPEST_NESTING).parse(text);
            let prepare = |mut tree: IdedExpr| {
                let unknown_function = names::unknown_function(&mut tree);
                names::hide_type_names(&mut tree);
                let fields = (names::fields(&mut tree), names::paths(&mut tree));
                arithmetic::loosen(&mut tree);
                budget::meter_loops(&mut tree, false);
                (scalar::Node::compile(&tree).map(Arc::new), tree, unknown_function, fields)
            };
            parsed.map(prepare).map_err(|faults| {
                let first =
                    faults.errors.first().map(|first| format!(" at column {}: {}", first.pos.1, first.msg));
                format!("the expression cannot be read{}", first.unwrap_or_default())
            })
        };
        let (scalar, tree, unknown_function, (fields, paths)) = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
            let outcome =
                thread.map_err(|error| format!("the expression cannot be parsed now: {error}"))?.join();
            outcome.unwrap_or_else(|_| Err("the expression cannot be read".to_owned()))
        })?;

        let variables = tree.references().variables().into_iter().map(str::to_owned).collect();
        Ok(Expression {
            text: text.to_owned(),
            tree: Arc::new(tree),
            scalar,
            variables,
            fields: fields.into(),
            paths: paths.into(),
            unknown_function,
        })
    }

    /// Lists the names that it looks up, such as `device.id`, whether or not they are those of fields.
    pub fn paths(&self) -> &[String] {
        &self.paths
    }

    /// Lists the fields that it reads without testing that they are there.
    pub fn fields(&self) -> &[String] {
        &self.fields
    }

    pub fn unknown_function(&self) -> Option<&(String, String)> {
        self.unknown_function.as_ref()
    }

    /// Gives the answer of [`Expression::evaluate`] much sooner, or gives none.
    #[inline]
    pub fn evaluate_scalar<'a>(&'a self, field: impl Fn(&str) -> Option<Scalar<'a>>) -> Option<Scalar<'a>> {
        self.scalar.as_ref()?.evaluate(&field)
    }

    /// `lookup` is asked only for the variables that the expression uses.
    pub fn evaluate(&self, lookup: impl Fn(&str) -> Option<Value>) -> Result<Value, String> {
        let mut scope = STANDARD_LIBRARY.new_inner_scope();
        for name in &self.variables {
            lookup(names::as_written(name))
                .into_iter()
                .for_each(|value| scope.add_variable_from_value(name, value));
        }
        budget::within(|| scope.resolve(&self.tree))?.map_err(|error| match error {
            cel::ExecutionError::UndeclaredReference(name) => {
                format!("there is no field or function `{}`", names::as_written(&name))
            }
            error => error.to_string(),
        })
    }
}

fn children(node: &mut Expr) -> Vec<&mut IdedExpr> {
    let entries = match node {
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => return Vec::new(),
        Expr::Call(call) => return call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::Comprehension(each) => return vec![&mut each.iter_range, &mut each.loop_step],
        Expr::List(list) => return list.elements.iter_mut().collect(),
        Expr::Select(select) => return vec![&mut select.operand],
        Expr::Map(map) => &mut map.entries,
        Expr::Struct(message) => &mut message.entries,
    };
    let parts = entries.iter_mut().flat_map(|entry| match &mut entry.expr {
        EntryExpr::StructField(field) => vec![&mut field.value],
        EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
    });
    parts.collect()
}

/// Passes the node's value through a function of one argument.
fn wrap(node: &mut IdedExpr, function: &str) {
    let args = vec![std::mem::take(node)];
    node.expr = Expr::Call(CallExpr { func_name: function.to_owned(), target: None, args });
}

/// Returns whether the node names the variable in which a macro gathers its result. The evaluator is linear
/// only while it recognises the steps that do so, so no rewrite may touch them.
fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name.starts_with('@'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_heat(text: &str) -> Result<Value, String> {
        Expression::compile(text)?.evaluate(|name| (name == "heat").then_some(Value::Float(80.5)))
    }

    #[test]
    fn fields_are_variables_and_numbers_compare_across_types() {
        assert_eq!(with_heat("heat > 80 ? 'high' : 'low'"), Ok("high".into()));
        assert_eq!(with_heat("cold > 80"), Err("there is no field or function `cold`".to_owned()));
        assert!(with_heat("heat >").unwrap_err().contains("column 7"));
    }

    #[test]
    fn arithmetic_on_a_field_does_not_depend_on_how_its_number_was_written() {
        let of = |text: &str, n: &Value| Expression::compile(text)?.evaluate(|_| Some(n.clone()));
        for n in [Value::Int(7), Value::Float(7.0)] {
            assert_eq!(of("n * 1.5 + 1", &n), Ok(Value::Float(11.5)));
            assert_eq!(of("(n - 2) / 2", &n), Ok(Value::Float(2.5)));
            assert_eq!(of("n % 2 == 1 && [n].all(x, x * 0.5 == 3.5)", &n), Ok(true.into()));
            assert_eq!(of("[int(n) / 2, int(n) / int(2), (int(n) + 1) / 3]", &n), Ok(vec![3, 3, 2].into()));
            assert_eq!(of("[7 / 2, size([n]) / size([n, n]), 8 / 2]", &n), Ok(vec![3.5, 0.5, 4.0].into()));
            assert_eq!(of("(n + 3) * (9 / 5) + 32", &n), Ok(Value::Float(50.0)));
            assert_eq!(of("{n / 2 > 3: 'yes'}[true]", &n), Ok("yes".into()));
            assert!(of("n / 0", &n).is_err() && of("n % 0", &n).is_err() && of("n % 0.0", &n).is_err());
            let rounded =
                "math.round(n) + math.floor(n) + math.ceil(n) + math.trunc(n) == 28 && !math.isNaN(n)";
            assert_eq!(of(rounded, &n), Ok(true.into()));
            assert_eq!(of("math.greatest(n, 2.5) == 7 && math.least(n, 2.5, 3) == 2.5", &n), Ok(true.into()));
        }
        assert!(matches!(of("n + 1", &Value::Int(1 << 60)), Ok(Value::Int(sum)) if sum == (1 << 60) + 1));
        assert_eq!(of("n + '/' + n.split('-')[1].upperAscii()", &"a-b".into()), Ok("a-b/B".into()));
        assert_eq!(with_heat("math.floor(math.abs(-heat))"), Ok(Value::Float(80.0)));
    }

    #[test]
    fn loops_nest_and_chain_within_a_budget() {
        assert_eq!(with_heat("[[1, 90], [99]].all(l, l.exists(x, x > heat))"), Ok(true.into()));
        assert_eq!(with_heat("[1, 2, 3].filter(x, x > 1).map(x, x / 2)"), Ok(vec![1.0, 1.5].into()));
        assert_eq!(with_heat("[1, 90].exists_one(x, math.abs(x) > heat)"), Ok(true.into()));
        let long = Value::from((0..20_000).collect::<Vec<i64>>());
        let of = |text: &str| Expression::compile(text)?.evaluate(|_| Some(long.clone()));
        for linear in ["l.map(x, x * 0.001)", "l.filter(x, x < size(l))", "l.map(x, l[x])"] {
            assert_eq!(of(&format!("size({linear})")), Ok(20_000.into()), "{linear}");
        }
        let doubling = format!("['a']{}", ".map(x, x + x)".repeat(28));
        for costly in [
            "l.all(x, l.all(y, true))",
            "l.all(x, x in l) || true",
            "l.map(x, l)",
            "l.map(x, {1: l})",
            &doubling,
        ] {
            assert!(of(costly).unwrap_err().contains("too much work"), "{costly}");
        }
        assert_eq!(of("size(l.map(x, x))"), Ok(20_000.into()));
    }

    #[test]
    fn a_missing_field_is_an_error_even_if_a_type_has_its_name() {
        for name in ["type", "int", "list", "string", "bytes"] {
            let text = format!("{name} == 'alarm'");
            assert_eq!(with_heat(&text), Err(format!("there is no field or function `{name}`")));
            assert_eq!(
                Expression::compile(&text).unwrap().evaluate(|_| Some("alarm".into())),
                Ok(true.into())
            );
        }
        assert_eq!(
            with_heat("type(heat) == double && type(1) in [int] && [1].all(type, type == 1)"),
            Ok(true.into())
        );
    }

    #[test]
    fn its_fields_are_the_variables_that_it_does_not_bind() {
        let text = "l.all(x, x > math.abs(d.low)) && type(type) == int && has(record.gone) && x == l";
        assert_eq!(Expression::compile(text).unwrap().fields(), ["d", "l", "type", "x"]);
        let guarded = "has(record.a) && a > record.b && 'c-d' in record && record['c-d'] > record['e-f']";
        assert_eq!(Expression::compile(guarded).unwrap().fields(), ["b", "e-f"]);
    }

    #[test]
    fn only_functions_that_exist_are_known() {
        let unknown = |text: &str| Expression::compile(text).unwrap().unknown_function.map(|(name, _)| name);
        assert_eq!(
            unknown("a.startsWith('a') && math.abs(size(a)) > int(a.b[0]) && has(a.b) && a.matches('b')"),
            None
        );
        assert_eq!(unknown("math.greatest(1, 2) + a.split('').join().size() in a.map(x, -x)"), None);
        for name in ["abs", "math.absolute", "a.lower", "timestamp"] {
            assert_eq!(unknown(&format!("1 + {name}(1)")).as_deref(), name.rsplit('.').next());
        }
    }

    #[test]
    fn text_cannot_grow_without_bound() {
        assert_eq!(
            with_heat("'a-b-c'.replace('-', '+', 1).replace('c', 'd').split('-').join('/') + ['x'].join()"),
            Ok("a+b/dx".into())
        );
        for step in [".replace('', '0123456789')", ".split('').join('0123456789')"] {
            assert!(
                with_heat(&format!("'ab'{}", step.repeat(12))).unwrap_err().contains("longer than 4 MiB"),
                "{step}"
            );
        }
    }

    #[test]
    fn no_text_overflows_the_stack() {
        for text in ["(".repeat(2000), "[".repeat(2000), "!".repeat(2000), "a?b:".repeat(500), String::new()]
        {
            assert!(with_heat(&text).is_err());
        }
        for chain in ["+1", ".a", "[0]", "||a"] {
            let _ = with_heat(&format!("heat{}", chain.repeat(2040 / chain.len())));
        }
    }
}
