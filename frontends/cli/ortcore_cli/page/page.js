const partitions = [...document.querySelectorAll("#partitions details")];

document.getElementById("filter").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const partition of partitions) {
    let found = false;
    for (const node of partition.querySelectorAll("li")) {
      node.hidden = !node.textContent.toLowerCase().includes(wanted);
      found ||= !node.hidden;
    }
    partition.hidden = !found;
    partition.open = found && wanted !== "";
  }
});

addEventListener("hashchange", () => {
  const partition = document.getElementById(location.hash.slice(1));
  if (partition) partition.open = true;
});
