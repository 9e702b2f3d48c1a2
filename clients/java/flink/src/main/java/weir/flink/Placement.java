package weir.flink;

import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.flink.configuration.ConfigOptions;
import org.apache.flink.configuration.ReadableConfig;

/** What Weir has told a job: its pipeline's name, and a node for each part. Both may be empty. */
record Placement(String pipeline, Map<String, String> nodes) {
  private static final Pattern NAME = Pattern.compile("[\\p{L}\\p{N}][\\p{L}\\p{N}._-]{0,62}");

  static Placement read(ReadableConfig config) {
    String pipeline = setting(config, "weir.pipeline");
    String written = setting(config, "weir.placement");
    Map<String, String> nodes = new HashMap<>();
    for (String pair : written.isEmpty() ? new String[0] : written.split(",", -1)) {
      String[] sides = pair.strip().split("\\s*=\\s*", -1);
      if (sides.length != 2 || !Stream.of(sides).allMatch(NAME.asMatchPredicate())) {
        throw new IllegalArgumentException(
            "weir.placement has `" + pair + "`; write it like read=edge-1,store=cloud-1");
      }
      if (nodes.put(sides[0], sides[1]) != null) {
        throw new IllegalArgumentException("weir.placement has `" + sides[0] + "` twice");
      }
    }
    if (pipeline.isEmpty() && !nodes.isEmpty()) {
      throw new IllegalArgumentException("weir.placement is set, but weir.pipeline is not");
    }
    return new Placement(pipeline, Map.copyOf(nodes));
  }

  private static String setting(ReadableConfig config, String key) {
    return config.get(ConfigOptions.key(key).stringType().defaultValue("")).strip();
  }

  static void checkName(String name) {
    if (!NAME.matcher(name).matches()) {
      throw new IllegalArgumentException(
          "`" + name + "` cannot name a part; use up to 63 letters, digits, `-`, `_` and `.`");
    }
  }

  /** Empty if the job has no placement at all. */
  Optional<String> node(String part) {
    if (!nodes.isEmpty() && !nodes.containsKey(part)) {
      throw new IllegalArgumentException("weir.placement has no node for `" + part + "`");
    }
    return Optional.ofNullable(nodes.get(part));
  }

  /** The agent reads it back from the job's plan, where Flink escapes text as HTML. */
  Optional<String> mark(String part) {
    if (pipeline.isEmpty()) {
      return Optional.empty();
    }
    Stream<String> words = Stream.concat(Stream.of(pipeline, part), node(part).stream());
    return Optional.of(words.map(Placement::encode).collect(Collectors.joining(" ", "[weir ", "]")));
  }

  private static String encode(String word) {
    return URLEncoder.encode(word, StandardCharsets.UTF_8).replace("+", "%20");
  }
}
